// Several runs' curves in the same charts.
import { swatch } from "./chart.js";
import { curves } from "./curves.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { poll } from "./polling.js";
import { loadRun, mayChange } from "./run.js";
import { heading, link, measured, state, table } from "./widgets.js";

const COLUMNS = {
  Run: null,
  State: "tight optional",
  Steps: "number optional",
  "Last loss": "number",
  "Validation before": "number optional",
  "Best validation": "number",
  "Best step": "number optional",
  "Tokens/s": "number optional",
};

export async function overlayPage(page, query, signal) {
  const [list, charts] = [table(COLUMNS), curves()];
  list.element.classList.add("card");
  page.append(heading("Overlay", { below: "Solid lines are training, and dashed lines validation." }), list.element, charts.element);
  await poll(signal, 2, async () => {
    const runs = await Promise.all(query.getAll("key").map((key) => loadRun(key, signal).catch((error) => unreadable(key, error))));
    list.show(runs.map(cells));
    charts.show(runs);
    return runs.some(mayChange);
  });
}

/** A run that has gone keeps its row, and hides no other. */
function unreadable(key, error) {
  if (!error.status || error.passing) throw error;
  return { key, name: key.replace(/^\w+\//, ""), state: error.status === 404 ? "Deleted" : "damaged", curves: {} };
}

const cells = (run, index) => [
  [swatch({ index }), h("a", { href: link("run", { key: run.key }), id: `open-${index}` }, run.name)],
  state(run),
  count(run.step),
  ...[run[run.measure], run.validation_before, run.best_validation].map((value) => measured(run, value)),
  count(run.best_step),
  count(run.tokens_per_s),
];
