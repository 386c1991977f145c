// What a check has found: counts, bad rows, lengths, and rows with the tokens that carry loss.
import { advice, isWorthSaying } from "./advice.js";
import { grid, linear, plot } from "./axes.js";
import { fill, h, svg } from "./dom.js";
import { count, figure, plural } from "./format.js";
import { card, failure, notes, stats, table } from "./widgets.js";

export function checkOf({ report, obstacle, held_out, histogram, samples }, form, choseColumns) {
  const { rows, validation } = report;
  const arePrompts = samples?.[0].reference !== undefined;
  const said = (part) => (part?.notes ?? []).filter((note) => isWorthSaying(note, choseColumns));
  const remarks = [...said(report), ...said(validation).map((note) => `Validation: ${note}`)];
  if (held_out) remarks.unshift(`With no validation file, a job holds out ${plural(held_out, "row")} to validate on.`);
  const aside = h("div", h("h2", "Good to know"), h("small", remarks.length ? "None of this is an error." : "Nothing stands out."));
  const counts = stats(
    [report.preference_pairs === rows && rows ? "Usable pairs" : arePrompts ? "Usable prompts" : "Usable rows", count(rows)],
    ["Bad rows", count(report.skipped_count + (validation?.skipped_count ?? 0))],
    validation && ["Validation rows", count(validation.rows)],
    ["Tokens", count(report.tokens)],
    !arePrompts && ["With loss", count(report.supervised_tokens), rows > 0 && `${Math.round((100 * report.supervised_tokens) / report.tokens)}%`],
    ["Images", count(report.images)],
    report.videos > 0 && ["Videos", count(report.videos)],
  );
  return [
    obstacle && failure(rows ? "A job would refuse these rows" : "Nothing to learn from yet", advice(obstacle, form)),
    card(null, counts),
    badRows("Bad rows", report, form),
    validation && badRows("Bad validation rows", validation, form),
    rows > 0 && h("div.pair", lengths(report.lengths, histogram), card(null, aside, notes(remarks.map((note) => advice(note, form))))),
    rows > 0 && viewer(samples, arePrompts),
  ].filter(Boolean);
}

function badRows(title, { skipped, skipped_count }, form) {
  const list = table({ Line: "least number", Reason: null }).show(skipped.map(({ line, reason }) => [count(line), advice(reason, form)]));
  const some = skipped.length < skipped_count ? ` These are the first ${count(skipped.length)} of ${count(skipped_count)}.` : "";
  list.tabIndex = 0;
  return skipped_count > 0 && card(null, h("div", h("h2", title), h("small", `A job skips them. To correct them, replace the files.${some}`)), list);
}

function lengths({ shortest, median, p99, longest }, { width, counts }) {
  const spread = `Shortest ${count(shortest)}, median ${count(median)}, 99th percentile ${count(p99)}, longest ${count(longest)}.`;
  const drawing = svg("svg");
  const box = plot({ role: "img", "aria-label": `Rows by their length. ${spread}` }, draw, drawing);

  function draw() {
    const across = linear(0, width * counts.length, box.clientWidth / 90, true);
    const { x, y, lines, bottom } = grid(box, across, linear(0, Math.max(3, ...counts), 3));
    const bars = counts.map((rows, index) => {
      const [start, height] = [index * width, rows && Math.max(2, bottom - y(rows))];
      const title = svg("title", `${plural(rows, "row")} of ${figure(start)} to ${figure(start + width - 1)} tokens`);
      return svg("rect", { x: x(start) + 1, y: bottom - height, width: Math.max(1, x(width) - x(0) - 2), height, rx: 1.5 }, title);
    });
    fill(drawing, lines, bars);
  }

  return card(null, h("div", h("h2", "Tokens in a row"), h("small", spread)), box);
}

function viewer(samples, arePrompts) {
  const [shown, place] = [h("div.stack"), h("small", { role: "status" })];
  let at = 0;

  function move(by) {
    at = (at + by + samples.length) % samples.length;
    const { line, file, pair, sequences, images, reference } = samples[at];
    fill(place, `Line ${count(line)}${file && ` of ${file}`}`);
    fill(
      shown,
      images.length > 0 && h("div.row", images.map((src) => h("img.thumbnail", { src, alt: `An image of line ${line}` }))),
      sequences.map(({ pieces, tokens, supervised }, index) => [
        h("pre.text.tokens", { tabindex: 0 }, pieces.map(([text, target]) => (target ? h("mark", text) : text))),
        h("small", sequences.length > 1 && (pair ? ["Chosen: ", "Rejected: "][index] : `Example ${index + 1}: `), plural(tokens, "token"), !arePrompts && `, ${count(supervised)} with loss`),
      ]),
      arePrompts && h("div", h("small", "Reference"), h("pre.text", { tabindex: 0 }, reference)),
    );
  }

  move(0);
  const step = (label, by) => h("button.small", { onclick: () => move(by) }, label);
  const title = arePrompts
    ? h("div", h("h2", "What the model is asked"), h("small", "It never sees the reference, with which the reward compares its own answers."))
    : h("div", h("h2", "What carries loss"), h("small", "The model learns to write the ", h("mark", "marked"), " text, and only reads the rest."));
  return card(null, h("div.row.spread", title, h("div.row", place, step("Previous", -1), step("Next", 1))), shown);
}
