// What the planner expects of a job that has not been started.
import { advice, datasetLink } from "./advice.js";
import { h } from "./dom.js";
import { compact, count, duration, figure, plural } from "./format.js";
import { bar, failure, notes, notice, stats, waiting } from "./widgets.js";

/** Why the job is sure to fail, if it is. */
export const obstacle = ({ problem, passing, obstacle }) => obstacle ?? (passing ? null : problem);

export function planOf(found, form) {
  const cause = obstacle(found);
  if (cause) return [failure("This job cannot run", advice(cause, form)), found.command && h("p", h("a", { href: datasetLink(form) }, "Open the dataset"))];
  if (found.waiting) return waiting(found.waiting);
  if (found.problem) return notice("warning", "No estimate", advice(found.problem, form));
  const { plan, report } = found;
  const skipped = report.skipped_count > 0 && `${plural(report.skipped_count, "bad row")} will be skipped.`;
  return [
    stats(
      ["Memory", `${figure(plan.peak_gib)} GiB`, `of ${figure(plan.usable_gib)}`],
      plan.fits && ["Training time", duration(plan.hours * 3600)],
      ["Steps", count(plan.steps)],
    ),
    bar("Memory", plan.peak_gib, plan.usable_gib, !plan.fits && "bad"),
    !plan.fits && notice("bad", `It does not fit on ${plan.gpus}`, advice(plan.reason, form)),
    found.on_cpu && notice("warning", "This server has no GPU", `The job will run on its CPU, far slower than on the ${found.gpu}.`),
    h("small", `It trains ${compact(plan.parameters_trained)} of ${compact(plan.parameters)} parameters on ${plan.gpus}. `, trust(plan)),
    notes([skipped, ...found.warnings, ...plan.notes].filter(Boolean).map((note) => advice(note, form))),
  ];
}

function trust({ calibrated }) {
  if (calibrated.hours) return null;
  return `The ${calibrated.peak_gib ? "time is" : "memory and the time are"} not calibrated against a run of this kind.`;
}
