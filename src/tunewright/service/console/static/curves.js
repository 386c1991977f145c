// The charts of one run, or of several laid over each other.
import { chart } from "./chart.js";
import { h } from "./dom.js";

const TITLES = {
  reward: "Reward",
  loss: "Loss",
  reward_std: "Reward spread",
  answer_length: "Answer length, tokens",
  cut_off: "Share of answers cut off",
  entropy: "Entropy",
  equal_groups: "Share of groups with equal rewards",
  reference_kl: "Divergence from the model as it began",
  sampler_kl: "Divergence of the sampler from the trainer",
  policy_loss: "Policy loss",
  reward_margin: "Reward margin",
  reward_accuracy: "Pairs ranked rightly",
  kl: "Divergence from the teacher",
  mtp_loss: "Multi-token loss",
  grad_norm: "Gradient norm",
  lr: "Learning rate",
  tokens_per_s: "Tokens a second",
  peak_gib: "Peak memory, GiB",
};

const EACH_REWARD = "rewards.";

/** `between` goes below the large charts, which are the reward's and the loss's. */
export function curves(between) {
  const charts = Object.entries(TITLES).map(([figure, title], index) => ({ figure, ...chart(title, index < 2) }));
  const [reward, loss, ...others] = charts.map(({ element }) => element);
  const element = h("div.stack", { hidden: true }, reward, loss, between, h("div.charts", others));

  function show(runs) {
    for (const figure of runs.flatMap((run) => Object.keys(run.curves))) {
      if (!figure.startsWith(EACH_REWARD) || charts.some((one) => one.figure === figure)) continue;
      charts.push({ figure, ...chart(`Reward: ${figure.slice(EACH_REWARD.length)}`) });
      others[0].before(charts.at(-1).element);
    }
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
