// The server's messages name settings. Here each becomes a link to the place in the console that changes it.
import { h } from "./dom.js";
import { link } from "./widgets.js";

const LABELS = { learning_rate: "learning rate", batch_size: "rows a step", "lora.adapter_dim": "LoRA rank" };

/** `form` is the job that the message is about, as the query of the page for a new job. */
export function advice(text, form) {
  const job = (label, changes) => h("a", { href: link("new", { ...form, ...changes }) }, label);
  const columns = (label, more) => h("a", { href: link("dataset", { name: form.dataset, config: form.config ?? "", columns: 1, ...more }) }, label);
  const percent = (share) => Number((100 * share).toPrecision(6));
  const rules = [
    [/, or plain text with data\.columns\.text=NAME/, () => null],
    [/(?:data\.columns\.\w+=\w+ )*data\.columns\.\w+=NAME(?: data\.columns\.\w+=\w+)*/, () => columns("the choices under Columns")],
    [/data\.columns\.\w+=\w*(?: data\.columns\.\w+=\w*)*/, (set) => columns(set, { set })],
    [/data\.user_template/, () => columns("the question's template")],
    [/data\.completion_template/, () => columns("the answer's template")],
    [/data\.(?:columns\.\w+|system)/, (name) => columns(name)],
    [/dataset_parameters\.max_skipped=[\d.]*\d allows/, (found) => `the ${percent(found.match(/=(\S+)/)[1])}% that a job may skip`],
    [/dataset_parameters\.max_skipped=([\d.]*\d)/, (_, share) => job(`the bad rows to skip to ${percent(share)}%`, { skipped: percent(share) })],
    [/the config's max_seq_length(?:=(\d+))?/, (_, tokens) => h("a", { href: link("models") }, tokens ? `a longest row of ${tokens} tokens` : "the model's longest row")],
    [/the model takes only text/, (found) => [`${found}; `, h("a", { href: link("models") }, "enable one that reads images"), ", and choose it"]],
    [/training_type (dpo|sft)/, (_, training) => job(training === "dpo" ? "a DPO method" : "a supervised method", { training })],
    [/(?:(?:train\.(?:recompute|pack_tokens|offload)|model\.weights)=\w+(?: \(in a new run\))? ?)+\b/, (found) => job(found, { settings: found.match(/\S+=\w+/g).join(" ") })],
    [/learning_rate|batch_size|lora\.adapter_dim/, (name) => job(LABELS[name])],
    [/`tunewright data check --json`/, () => h("a", { href: link("dataset", { name: form.dataset, config: form.config ?? "" }) }, "the dataset's check")],
  ];
  return rewrite(text, rules);
}

/** Earlier rules take their matches first. */
function rewrite(text, [rule, ...others]) {
  if (!rule || !text) return [text];
  const [parts, [pattern, replace]] = [[], rule];
  let end = 0;
  for (const found of text.matchAll(new RegExp(pattern, "g"))) {
    parts.push(rewrite(text.slice(end, found.index), others), replace(...found));
    end = found.index + found[0].length;
  }
  return [parts, rewrite(text.slice(end), others)];
}

/** Notes on which files were read, and which columns if the user chose those, would read like complaints. */
export const isWorthSaying = (note, choseColumns) => !/^Read .* from /s.test(note) && !(choseColumns && note.includes("these columns are not read"));
