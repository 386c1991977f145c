// Adding a dataset, and the list of those that there are.
import { h } from "./dom.js";
import { moment, shortName, unixTime } from "./format.js";
import { datasets, fullName } from "./choices.js";
import { uploadForm } from "./upload-form.js";
import { heading, link, table } from "./widgets.js";

export async function datasetsPage(page, query, signal) {
  const replaced = query.get("replace");
  const below = "The new files take the place of all the old ones. The choice of columns stays, and jobs keep their own copy.";
  if (replaced) return page.append(heading(`Replace the files of ${shortName(replaced)}`, { below }), ...uploadForm(signal, replaced));
  page.append(heading("Datasets"), ...uploadForm(signal));
  const found = await datasets(signal);
  const list = table({ Dataset: null, Files: "optional", Added: "number" });
  list.element.classList.add("card");
  if (found.length) page.append(list.show(found.map(cells)));
}

const cells = (dataset) => [
  [h("a", { href: link("dataset", { name: fullName(dataset) }) }, shortName(fullName(dataset))), dataset.description && h("small", dataset.description)],
  h("code.muted", dataset.files_url),
  h("span.muted", moment(unixTime(dataset.created_at))),
];
