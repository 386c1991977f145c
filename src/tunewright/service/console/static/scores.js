// Scoring a job against its base on held-out rows, and the result.
import { advice } from "./advice.js";
import { datasets, fullName } from "./choices.js";
import { fill, h } from "./dom.js";
import { count, percent, plural, shortName } from "./format.js";
import { METRICS } from "./jobs.js";
import { bar, card, empty, failure, field, notes, notice, options, stats, table, waiting } from "./widgets.js";

const SPLITS = { validation: "This job's validation rows", test: "The files that were uploaded as Test" };
const BOXES = { has_box: "Has a box", em_any_form: "Right, boxed or not" };
const points = (share) => `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}`;

export function conclusionOf(score) {
  const { all, unseen, conclusion } = score?.results ?? {};
  const gain = conclusion && (score.results.overlap ? unseen : all)?.gain.em;
  return conclusion && notice(gain?.low > 0 ? "good" : gain?.high < 0 ? "bad" : "warning", "Verdict on the answers", conclusion);
}

/** `tasks` starts and discards the scoring. */
export function scorePanel(tasks, signal) {
  const [rows, metric] = [h("select", options(Object.entries(SPLITS))), h("select", options(Object.entries(METRICS)))];
  const [start, stop] = [h("button.primary", "Score against the base"), h("button", { type: "button", onclick: () => tasks.discard("score") }, "Stop")];
  const longest = h("input", { type: "number", min: 1, value: 512, required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    tasks.start("score", { metric: metric.value, longest: longest.valueAsNumber, [rows.value in SPLITS ? "split" : "dataset"]: rows.value });
  };
  const limit = field("Most new tokens", longest, "A long reference gets more. Fewer are quicker.");
  const fields = h("div.fields", field("Rows to score", rows, "Another dataset needs the same columns."), field("Metric", metric), limit);
  const [form, result] = [h("form.card", { hidden: true, onsubmit }, fields, h("div.row", start, stop)), h("div.stack")];
  let isFilled = false;

  async function show(run) {
    const { job, results: { score, obstacle } } = run;
    const isBusy = ["waiting", "running", "stopping"].includes(score?.state);
    if (!isFilled && !obstacle) {
      const { grpo } = job.hyperparameters;
      const others = (await datasets(signal)).map(fullName).filter((name) => name !== job.dataset);
      fill(rows, options([...Object.entries(SPLITS), ...others.map((name) => [name, `The dataset ${shortName(name)}`])], score?.rows));
      [metric.value, longest.value, isFilled] = [score?.metric ?? grpo?.reward?.[0] ?? "auto", score?.longest ?? grpo?.max_new_tokens ?? longest.value, true];
    }
    [form.hidden, start.disabled, stop.hidden] = [Boolean(obstacle), isBusy, !isBusy];
    if (isBusy) fill(result, card(null, progressOf(score)));
    else if (score?.error) fill(result, failure("The job was not scored", advice(score.error, run.form)));
    else fill(result, score ? resultOf(score, run.form) : obstacle && empty("Nothing to score", obstacle));
  }

  return { element: [form, result], show };
}

function progressOf({ state, progress }) {
  if (state !== "running") return waiting(state === "waiting" ? "Waiting for a free device" : "Stopping");
  if (!progress) return waiting("Loading the model");
  return [h("p", { role: "status" }, `The two models have given ${count(progress[0])} of ${plural(progress[1], "answer")}.`), bar("Answers", ...progress)];
}

const parts = (base, tuned, key) => Object.entries(tuned).map(([name, one]) => [name, one.rows, base[name]?.[key], one[key]]);

function breakdown(title, rows) {
  const list = table({ [title]: null, Rows: "number", Base: "number", Tuned: "number" });
  list.element.classList.add("card");
  return list.show(rows.map(([name, size, ...shares]) => [name, count(size), ...shares.map(percent)]));
}

function resultOf({ rows, results }, form) {
  const { all, step, overlap, skipped_reasons, wrong } = results;
  const { base, model, gain } = all;
  const remarks = [
    overlap > 0 && `${plural(overlap, "row")} were trained on, which inflates these figures.`,
    base.cut_off + model.cut_off > 0 && `An answer that runs on past its limit is wrong: ${percent(base.cut_off)} of the base's did, and ${percent(model.cut_off)} of the tuned model's.`,
    ...skipped_reasons.map(({ rows, line, reason }) => [`${plural(rows, "row")} could not be scored, such as line ${count(line)}: `, advice(reason, form)]),
  ];
  const figures = stats(
    ["Base", percent(base.em.mean), "right"],
    ["Tuned", percent(model.em.mean), "right"],
    ["Gain", points(gain.em.mean), `${points(gain.em.low)} to ${points(gain.em.high)}`],
    ["Rows fixed", count(all.fixed)],
    ["Rows broken", count(all.broken)],
  );
  const scope = `${SPLITS[rows] ?? shortName(rows)}: ${plural(all.rows, "row")}, scored by ${all.metrics.join(" and ")} at step ${count(step)}. The gain has a 95% interval, and the Report tab has more.`;
  const clip = (text) => h("span.example", { title: text.slice(0, 2000) }, text.slice(0, 300));
  const mistakes = wrong.map((row) => [count(row.line), clip(row.question), clip(row.reference), clip(row.model.answer), clip(row.base.answer)]);
  return [
    card(null, figures, h("small", scope), notes(remarks.filter(Boolean))),
    model.has_box && breakdown("Format and correctness", Object.entries(BOXES).map(([key, name]) => [name, all.rows, base[key].mean, model[key].mean])),
    model.json && breakdown("Field", [["Valid JSON", all.rows, base.json.valid, model.json.valid], ...parts(base.json.fields, model.json.fields, "accuracy")]),
    model.label && breakdown("F1 of the class", parts(base.label.classes, model.label.classes, "f1")),
    wrong.length > 0 && card("Some rows that the tuned model gets wrong", table({ Line: "least number", Question: "optional", Reference: null, Tuned: null, Base: "optional" }).show(mistakes)),
  ];
}
