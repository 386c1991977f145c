// A dataset: how its columns are read, and its check for the model that is chosen.
import { advice } from "./advice.js";
import { get, patch, post } from "./api.js";
import { checkOf } from "./check.js";
import { chooser, configs, fullName, noModels } from "./choices.js";
import { columnChooser, parseSettings, settingsOf, withSettings } from "./columns.js";
import { fill, h } from "./dom.js";
import { shortName } from "./format.js";
import { notOffered, TRAINING } from "./jobs.js";
import { poll } from "./polling.js";
import { datasetPath, deleteDataset } from "./upload.js";
import { attempt, card, confirmed, failure, heading, inlineField, link, options, remember, waiting } from "./widgets.js";

export async function datasetPage(page, query, signal) {
  const dataset = query.get("name") ?? "";
  let [record, offered] = await Promise.all([get(datasetPath(dataset), {}, signal), configs(signal)]);
  const [model, start] = [chooser(offered, query.get("config") || null), h("a.button.primary", "Start a job")];
  const kind = h("select", options([["sft", "Answers"], ["dpo", "Preference pairs"], ["grpo", "Prompts, for rewards"], ["distillation", "Answers, for distillation"]], query.get("training")));
  const [trouble, body, columns] = [h("div.stack"), h("div.stack"), h("details.card", { hidden: true })];
  const replace = h("a.button", { href: link("datasets", { replace: dataset }) }, "Replace files");
  const actions = [h("button.bad", { onclick: discard }, "Delete"), replace, offered.length > 0 && start];
  page.append(heading(shortName(dataset), { below: "The rows as the model will see them.", actions }), trouble);
  if (!offered.length) return page.append(noModels());
  page.append(h("div.row", inlineField("Model", model), inlineField("Rows", kind)), columns, body);
  const form = () => ({ dataset, config: model.value, training: kind.value });
  let checking = null;

  async function discard() {
    if (!(await confirmed("Delete this dataset?", "Its files are deleted for good. Jobs that used it keep their results.", "Delete the dataset", "Keep it"))) return;
    if (await attempt(trouble, "The dataset was not deleted", () => deleteDataset(record))) location.hash = link("datasets");
  }

  const isSaved = (settings) => JSON.stringify(Object.entries(settings).sort()) === JSON.stringify(Object.entries(settingsOf(record.custom_fields)).sort());

  /** The address keeps choices that are not saved yet, and a job cannot start without them. */
  function onchange(settings) {
    const saved = isSaved(settings);
    remember({ set: null, draft: saved ? null : JSON.stringify(settings) });
    body.ariaBusy = start.ariaDisabled = start.inert = !saved;
  }

  async function save(settings) {
    record = await patch(datasetPath(dataset), { custom_fields: withSettings(record.custom_fields, settings) });
    onchange(settings);
    check();
  }

  function offerColumns({ first_rows: rows, report }) {
    if (!columns.hidden || !rows?.length) return;
    const drafted = query.has("draft") ? JSON.parse(query.get("draft")) : settingsOf(record.custom_fields);
    const settings = { ...drafted, ...parseSettings((query.get("set") ?? "").split(" ")) };
    columns.append(h("summary", "Columns"), columnChooser(rows, settings, { form, onchange, save, signal }));
    columns.open = !report?.rows || query.has("columns") || Object.keys(settings).length > 0;
    columns.hidden = false;
  }

  /** Until the user has chosen, the rows choose the model and their kind. Returns whether either has changed. */
  async function suit({ report, mostly_pairs }, current) {
    const before = JSON.stringify(form());
    if (mostly_pairs && !query.has("training")) kind.value = "dpo";
    if (!query.get("config") && report?.skipped.some(({ reason }) => reason.includes("the model takes only text"))) {
      const abilities = await Promise.all(offered.map(({ target }) => get("_console/abilities", { target: fullName(target) }, current)));
      model.value = fullName(offered.find((_, index) => abilities[index].images) ?? offered[0]);
    }
    return JSON.stringify(form()) !== before;
  }

  function choose() {
    for (const [name, value] of Object.entries({ config: model.value, training: kind.value })) query.set(name, value);
    remember({ config: model.value, training: kind.value });
    check();
  }

  async function check() {
    checking?.abort();
    const current = AbortSignal.any([signal, (checking = new AbortController()).signal]);
    if (!model.value) return fill(body, failure("Choose a model", "The one that this link names is no longer offered."));
    fill(body, card(null, waiting("Checking")));
    try {
      await poll(current, 0.5, async () => {
        const config = model.value;
        const { training_options, target } = offered.find((one) => fullName(one) === config);
        const { training_type, finetuning_type } = training_options.find((option) => option.training_type === kind.value) ?? {};
        start.href = link("new", form());
        if (!training_type) {
          fill(body, failure("These rows cannot be checked for this model", notOffered(`${TRAINING[kind.value]} training`)));
          return false;
        }
        const distillation = training_type === "distillation" ? { teacher: fullName(target) } : null; // any will do, since only the rows are read
        const found = await post("_console/check", { config, dataset, hyperparameters: { training_type, finetuning_type, distillation } }, current);
        if (found.waiting || (await suit(found, current))) return fill(body, card(null, waiting(found.waiting ?? "Checking the rows")));
        offerColumns(found);
        const again = h("div", h("button", { onclick: check }, "Check again"));
        if (found.problem) fill(body, failure("These rows cannot be read yet", advice(found.problem, form())), found.passing && again);
        else body.replaceChildren(...checkOf(found, form(), !isSaved({})));
        return false;
      });
    } catch (error) {
      if (!current.aborted) fill(body, failure("This dataset cannot be checked", error.message));
    }
  }

  for (const select of [model, kind]) select.addEventListener("change", choose);
  await check();
}
