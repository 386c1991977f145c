// The charts of one run, or of several laid over each other.
import { chart } from "./chart.js";
import { h } from "./dom.js";

const TITLES = {
  loss: "Loss",
  reward_margin: "Reward margin",
  reward_accuracy: "Pairs ranked rightly",
  kl: "Divergence from the teacher",
  mtp_loss: "Multi-token loss",
  grad_norm: "Gradient norm",
  lr: "Learning rate",
  tokens_per_s: "Tokens a second",
  peak_gib: "Peak memory, GiB",
};

export function curves() {
  const charts = Object.entries(TITLES).map(([figure, title]) => ({ figure, ...chart(title, figure === "loss") }));
  const [first, ...others] = charts.map(({ element }) => element);
  const element = h("div.stack", { hidden: true }, first, h("div.charts", others));

  function show(runs) {
    const steps = Math.max(0, ...runs.map((run) => run.step ?? 0));
    for (const one of charts) {
      const series = runs.flatMap((run, index) => seriesOf(run, one.figure, runs.length > 1 ? index : null));
      one.element.hidden = !series.length;
      one.show(series, steps);
    }
    element.hidden = charts.every((one) => one.element.hidden);
  }

  return { element, show };
}

/** A run among others has one colour, by its `index`. */
function seriesOf({ name, curves }, figure, index) {
  const alone = index === null;
  return [
    { name: alone ? "Training" : name, points: curves[figure], index: index ?? 0 },
    { name: alone ? "Validation" : `${name}, validation`, points: curves[`validation_${figure}`], index: index ?? 1, dashed: true },
  ].filter(({ points }) => points);
}
