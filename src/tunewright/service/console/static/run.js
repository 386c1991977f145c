// One run as the pages see it: what its events say and, if it is a job, what the queue says.
import { get } from "./api.js";
import { shortName } from "./format.js";
import { figuresOf, hasEnded, jobName, jobPath, jobState, latestWord } from "./jobs.js";

export async function loadRun(key, signal) {
  const path = jobPath(key);
  const job = path && (await get(path, {}, signal)); // first, so that an ended job's events are all there
  const run = { ...(await get("_console/run", { key }, signal)), key, job };
  if (!job) return { ...run, form: run.form && { ...run.form, config: shortName(run.form.config) } };
  const removed = hasEnded(job) && !run.began && job.status_details.steps_completed > 0;
  const state = job.status === "running" && run.state === "killed" ? "restarting" : jobState(job);
  return {
    ...run,
    ...(removed && { ...figuresOf(job), ...remembered(job) }),
    removed,
    name: jobName(job),
    state,
    trained: run.state === "completed",
    error: job.status === "failed" ? (latestWord(job).detail ?? run.error ?? latestWord(job).message) : null,
    seconds_left: state === "running" ? run.seconds_left : null,
    ...(state === "restarting" && { tokens_per_s: null }),
  };
}

/** What the job's record still has, once its folder is gone. */
const remembered = ({ status_details: details }) => ({
  verdict: details.verdict,
  loss: details.last_train_loss ?? details.metrics.metrics.train_loss.at(-1)?.value,
  validation_before: details.verdict?.before,
  best_step: details.best_step,
  step: details.steps_completed,
  tokens_per_s: details.tokens_per_second ?? null,
});

/** A run from the command line may be resumed or evaluated at any time. */
export const mayChange = ({ job }) => !job || !hasEnded(job);
