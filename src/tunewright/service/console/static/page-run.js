// One run: where it stands, and tabs for its curves, logs, answers, scores, exports, report and settings.
import { advice, datasetLink, isWorthSaying } from "./advice.js";
import { address, get, post, remove } from "./api.js";
import { askPanel } from "./ask.js";
import { curves } from "./curves.js";
import { fill, h } from "./dom.js";
import { downloading, exportPanel } from "./exports.js";
import { compact, count, duration, figure, loss, moment, percent, shortName } from "./format.js";
import { hasEnded, jobPath, latestWord, methodName, resultsPath } from "./jobs.js";
import { logsPanel } from "./logs.js";
import { poll } from "./polling.js";
import { loadRun, mayChange } from "./run.js";
import { conclusionOf, scorePanel } from "./scores.js";
import { tabs } from "./tabs.js";
import { attempt, bar, card, code, confirmed, empty, facts, failure, heading, link, notes, notice, remember, state, stats, toneOf, waiting } from "./widgets.js";

const REMOVED = "The job's folder, with its events, logs and report, is no longer kept.";

export async function runPage(page, query, signal) {
  const key = query.get("key") ?? "";
  const [top, trouble, noCurves, sampled, report, settings] = Array.from({ length: 6 }, () => h("div.stack"));
  const tasks = {
    start: (name, body = {}) => act("That was not started", () => post(`${resultsPath(job)}/${name}`, body)),
    discard: (name) => act("That was not done", () => remove(`${resultsPath(job)}/${name}`)),
  };
  const [charts, ofJob] = [curves(sampled), { Logs: logsPanel(signal), Compare: askPanel(signal), Score: scorePanel(tasks, signal), Export: exportPanel(tasks) }];
  const panels = Object.fromEntries(jobPath(key) ? Object.entries(ofJob).map(([label, { element }]) => [label, element]) : []);
  page.append(top, trouble, tabs({ Curves: [noCurves, charts.element], ...panels, Report: report, Settings: settings }, query.get("tab"), (tab) => remember({ tab })));
  fill(top, waiting("Loading the run"));
  let [job, watching] = [null, null];

  /** Whatever came of it, the page then shows how things stand. */
  async function act(title, work) {
    await attempt(trouble, title, work);
    await watch().catch((error) => fill(trouble, failure("This page is out of date", error.message)));
  }

  async function cancel() {
    if (!(await confirmed("Cancel this job?", "It stops at once, and publishes no model.", "Cancel the job", "Let it run"))) return;
    await act("The job was not cancelled", () => post(`${jobPath(key)}/cancel`, {}));
  }

  async function discard() {
    const consequence = "Its checkpoints, logs, scores and the exports made here are deleted for good. A model that it published stays.";
    if (!(await confirmed("Delete this job's files?", consequence, "Delete the files", "Keep them"))) return;
    await act("The files were not deleted", () => remove(`${jobPath(key)}/files`));
  }

  function watch() {
    watching?.abort();
    const current = AbortSignal.any([signal, (watching = new AbortController()).signal]);
    return poll(current, 1, () => refresh(current));
  }

  async function refresh(current) {
    const results = jobPath(key) && (await get(resultsPath({ id: key.slice(4) }), {}, current)); // first, since a task rewrites the report
    const run = { ...(await loadRun(key, current)), results };
    if (run.job?.status === "cancelled" && job?.status !== "cancelled") fill(trouble); // a cancel whose reply was lost has worked
    job = run.job;
    fill(top, title(run, cancel, discard), conclusionOf(results?.score), verdictOf(run), news(run), restart(run), (run.began || run.removed) && summary(run));
    charts.show([run]);
    fill(sampled, run.sampled.length > 0 && card("Sampled answers", h("div.pair.top-aligned", run.sampled.map(answersOf))));
    sampled.hidden = !run.sampled.length;
    fill(noCurves, charts.element.hidden && withoutCurves(run));
    fill(report, reportOf(run));
    fill(settings, settingsOf(run));
    if (job) await Promise.all(Object.values(ofJob).map(({ show }) => show(run)));
    return mayChange(run) || results.busy;
  }

  await watch();
}

function title(run, cancel, discard) {
  const { name, job, form, began, results } = run;
  const parts = job
    ? [shortName(job.config_snapshot.base_model), methodName(job.hyperparameters), shortName(job.dataset)]
    : ["From the command line", began && `started ${moment(began)}`];
  const [format, kind] = job?.hyperparameters.finetuning_type === "lora" ? ["peft", "adapter"] : ["merged", "model"];
  const actions = job && [
    !hasEnded(job) && h("button.bad", { id: "cancel", onclick: cancel }, "Cancel job"),
    hasEnded(job) && began && h("button", { id: "discard", onclick: discard }, "Delete files"),
    hasEnded(job) && h("a.button", { href: link("new", form) }, "Edit and run again"),
    results.exports[format]?.state === "published" && h("a.button.primary", downloading(job, format), `Download ${kind}`),
  ];
  return heading(name, { beside: state(run), below: parts.filter(Boolean).join(" · "), actions });
}

/** Until the run has completed, a gain is not shown as a success. */
function verdictOf({ state: now, verdict }) {
  if (!verdict) return null;
  const isFinal = now === "completed";
  const title = isFinal ? "Verdict" : now === "running" ? "So far" : "When it stopped";
  return notice(isFinal || !verdict.helped ? toneOf(verdict) : "busy", title, verdict.text);
}

function news({ state: now, error, job, form, left_out, updated, step, steps, trained, measure }) {
  const [moved, better] = measure === "reward" ? ["rose", "higher"] : ["fell", "lower"];
  const best = job?.status_details.best_step;
  if (now === "completed" && (step < steps || best < step)) {
    const early = step < steps ? `Training stopped early, at step ${count(step)} of ${count(steps)}, since the validation ${measure} no longer ${moved}. ` : "";
    const published = best < step ? `No later step had a ${better} validation ${measure} than step ${count(best)}.` : "";
    return notice("warning", best < step ? `Step ${count(best)} was published` : "It stopped early", early + published);
  }
  const without = left_out.length > 0 && ` It leaves out ${left_out.join(", ")}, so its result may differ.`;
  const again = [" A run from the command line cannot be resumed here.", form && [" ", h("a", { href: link("new", form) }, "Start a job like it"), ", with its model and hyperparameters.", without]];
  if (now === "failed" && !job) return failure("The run failed", [form ? advice(error, form) : error, again]);
  if (now === "failed") return failure("The run failed", [advice(error, form), "\n", h("a", { href: datasetLink(form) }, "Open the dataset")]);
  if (now === "killed") return failure("Its process has gone", [`The last event was on ${moment(updated)}.`, again]);
  if (now === "silent") return notice("warning", "No news", [`The last event was on ${moment(updated)}, so it may have been killed.`, again]);
  return now === "running" && job && trained && notice("busy", "Training is done", latestWord(job).detail ?? "The result is being saved.");
}

/** Why the step has gone back, or is about to. */
function restart({ state: now, job, form, resumed_from }) {
  const cause = job?.status_details.status_logs.findLast(({ message }) => message === "Restarting")?.detail;
  if (now === "restarting") return notice("warning", "Its worker stopped, and is being restarted", advice(cause, form));
  const text = cause ?? (Number.isFinite(resumed_from) && `It went on from its checkpoint at step ${count(resumed_from)}, and repeats any later steps.`);
  return now === "running" && text && notice("warning", "It was restarted", advice(text, form));
}

function summary(run) {
  const running = run.state === "running";
  return card(
    null,
    stats(
      ["Step", count(run.step), !run.removed && `of ${count(run.steps)}`],
      [`Last ${run.measure}`, loss(run[run.measure]), Number.isFinite(run.reward_std) && `± ${loss(run.reward_std)}`],
      Number.isFinite(run.validation_before) && ["Validation before", loss(run.validation_before), run.measure === "reward" && "reward"],
      Number.isFinite(run.best_validation) && ["Best validation", loss(run.best_validation), run.best_step && `at step ${count(run.best_step)}`],
      Number.isFinite(run.answer_length) && ["Answer length", figure(run.answer_length), "tokens"],
      Number.isFinite(run.cut_off) && ["Cut off", percent(run.cut_off)],
      Number.isFinite(run.entropy) && ["Entropy", loss(run.entropy)],
      ["Speed", count(run.tokens_per_s), "tokens/s"],
      ["Elapsed", duration(run.removed ? run.job.status_details.elapsed_time : run.updated - run.began)],
      running && ["Time left", duration(run.seconds_left)],
    ),
    running && bar("Progress", run.step, run.steps),
  );
}

function answersOf({ step, answers }) {
  const block = (label, text) => h("div", h("small", label), h("pre.text", { tabindex: 0 }, text));
  const label = ({ reward, cut_off }) => ["Answer", reward !== null && `reward ${figure(reward)}`, cut_off && "cut off"].filter(Boolean).join(", ");
  return h("div.stack", block(`Step ${count(step)}, the prompt of ${answers[0].row}`, answers[0].prompt), answers.map((one) => block(label(one), one.answer)));
}

function withoutCurves({ job, form, state: now, removed }) {
  if (removed) return empty("No curves", REMOVED);
  if (["failed", "cancelled", "stopped"].includes(now)) return empty("No curves", "The run ended before its first step.");
  return card(null, waiting(advice((job && latestWord(job).detail) || "Waiting for the first step", form)));
}

function reportOf({ key, report, removed }) {
  if (!report) return empty("No report", removed ? REMOVED : "A run writes its report when training ends.");
  const href = address("_console/report", { key, written: report });
  return [
    h("iframe", { src: href, sandbox: true, title: "The run's report", loading: "lazy" }),
    h("p", h("a", { href, target: "_blank", rel: "noopener" }, "Open the report in a new tab")),
  ];
}

function settingsOf({ job, form, facts: known, spec }) {
  const warnings = job?.warnings.map(({ message, explanation }) => [message, explanation].filter(Boolean).join(" "));
  const about = facts({
    Job: job?.id,
    "Tuned model": job?.output_model,
    Dataset: job && h("a", { href: datasetLink(form) }, job.dataset),
    Device: known.device && (known.world_size > 1 ? `${known.world_size} × ${known.device}` : known.device),
    Rows: known.rows && count(known.rows),
    "Trained parameters": known.parameters_trained && compact(known.parameters_trained),
    "All parameters": known.parameters && compact(known.parameters),
  });
  return h("div.pair.top-aligned", card("About", about, notes(warnings?.filter((note) => isWorthSaying(note)).map((note) => advice(note, form)) ?? known.notes)), spec && card("spec.yaml", code(spec)));
}
