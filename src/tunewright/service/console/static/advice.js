// The server's remedies are written for the command line. Here each becomes a link to the place in the console that does it.
import { h } from "./dom.js";
import { link } from "./widgets.js";

export const MOST_GPUS = Number(document.body.dataset.gpus) || Infinity;
const SETTING = String.raw`\b(?:${document.body.dataset.settings})\b`; // one that a job can be given
const ASSIGNED = String.raw`${SETTING}=\w+(?:,\d+)*`;
const LAYOUT = /^parallel\.(?!processes)/;
const USERS_TEXT = new RegExp(document.body.dataset.usersText, "g");
const LABELS = { learning_rate: "learning rate", batch_size: "rows a step", "lora.adapter_dim": "LoRA rank" };
const SAMPLING = { reward: "the reward", max_new_tokens: "the longest answer", num_generations_per_prompt: "the answers per prompt", generation_temperature: "the temperature" };
const EXPORTS = { merged: "the merged model", peft: "the adapter for PEFT", vllm: "the adapter for vLLM" };
const SERVERS_OWN = /\b(HF|TUNEWRIGHT|NCCL|MASTER)_[A-Z]|model_uri|data\.template\b|--kubernetes|\bInstall |newer llama|free some space|log has the cause|enough host memory|node's driver/;

/** The page of a job's dataset, with the check for that job's model and method. */
export const datasetLink = ({ dataset, config = "", training }, more) => link("dataset", { name: dataset, config, ...(training && { training }), ...more });

/** `form` is the job that the message is about, as the query of the page for a new job. */
export function advice(text, form = {}) {
  const to = (label, page, query) => h("a", { href: link(page, query) }, label);
  const job = (label, changes) => to(label, "new", { ...form, ...changes });
  const dataset = (label, more) => (form.dataset?.includes("/") ? h("a", { href: datasetLink(form, more) }, label) : to(label, "datasets"));
  const columns = (label, more) => dataset(label, { columns: 1, ...more });
  const exported = (label) => to(label, "run", { key: new URLSearchParams(location.hash.split("?")[1]).get("key"), tab: "Export" });
  const percent = (share) => Number((100 * share).toPrecision(6));
  const smaller = ["Choose ", job("a smaller model"), form.finetuning === "all_weights" && [" or ", job("a LoRA method", { finetuning: "lora" })], ", or lower "];
  const moreGpus = (_, gpus, changes) =>
    gpus <= MOST_GPUS
      ? ["It would fit on ", job(`${gpus} such GPUs`, { ...applied(form, changes), gpus }), `, with ${changes}.`]
      : [`It needs ${gpus} such GPUs, and a job here can have ${MOST_GPUS}. `, smaller, to("the model's longest row", "models"), "."];
  const assigned = (found) => {
    const changes = applied(form, found);
    if (changes.gpus > MOST_GPUS) return `${found} (a job here can have ${MOST_GPUS})`;
    return sorted({ ...form, ...changes }) === sorted(form) ? found : job(found, changes); // the same job is no remedy
  };
  const rules = [
    [/To enable it, PATCH \S+ with \{"enabled": true\}/, () => to("Enable it", "models")],
    [/restart the server or PATCH the target with \{"enabled": true\}/, () => "press Try again"],
    [USERS_TEXT, (found) => found], // after the two remedies that have quotes of their own

    [/, or plain text with data\.columns\.text=NAME/, () => null],
    [/(?:data\.columns\.\w+=\w+ )*data\.columns\.\w+=NAME(?: data\.columns\.\w+=\w+)*/, () => columns("the choices under Columns")],
    [/data\.columns\.\w+=\w*(?: data\.columns\.\w+=\w*)*/, (set) => columns(set, { set })],
    [/data\.user_template/, () => columns("the question's template")],
    [/data\.completion_template/, () => columns("the answer's template")],
    [/data\.(?:columns\.\w+|system)/, (name) => columns(name)],
    [/dataset_parameters\.max_skipped=[\d.]*\d allows/, (found) => `the ${percent(found.match(/=(\S+)/)[1])}% that a job may skip`],
    [/dataset_parameters\.max_skipped=([\d.]*\d)/, (_, share) => job(`the bad rows to skip to ${percent(share)}%`, { skipped: percent(share) })],
    [/`tunewright data check --json`/, () => dataset("the dataset's check")],
    [/Add rows, or a file under validation\/\./, () => [to("Replace the files", "datasets", { replace: form.dataset }), ", with more rows or a validation file."]],

    [/the config's max_seq_length(?:=(\d+))?/, (_, tokens) => to(tokens ? `a longest row of ${tokens} tokens` : "the model's longest row", "models")],
    [/the model takes only text/, (found) => [`${found}; `, to("enable one that reads images", "models"), ", and choose it"]],
    [/GET \/v1\/\S+(?= lists| shows)/, () => to("The Models page", "models")],

    [/It would fit on (\d+) such GPUs, with (.*?)\.(?=\s|$)/, moreGpus],
    [/Use (?:a machine with more memory|a larger device|larger ones), or lower /, () => smaller],
    [/,? and (?:then )?--resume(?: continues from it)?| \(in a new run\)/, () => null], // a link starts a new job
    [/Merge with --float32, .*\(--to peft or vllm\)/, () => [job("Train for longer"), " or, with LoRA, ", exported("export the adapter")]],
    [/training_type (dpo|sft)/, (_, training) => job(training === "dpo" ? "a DPO method" : "a supervised method", { training })],
    [/grpo\.(reward|max_new_tokens|num_generations_per_prompt|generation_temperature)\b(?!=)/, (_, name) => job(SAMPLING[name])],
    [/(?:Leave them out with|Name some linear layers in) (?:lora|full)\.[^]*?(?=\.(?:\s|$))/, () => job("Choose another model")], // the form cannot choose layers
    [/method=full/, () => job("a method that trains all weights", { finetuning: "all_weights" })],
    [`${ASSIGNED}(?: ${ASSIGNED})*`, assigned],
    [/parallel\.processes alone/, (found) => job(found, applied(form, "parallel.stages=null"))], // a layout with no degrees
    [SETTING, (name) => job(name, { settings: form.settings ?? "" })],
    [/learning_rate|batch_size|lora\.adapter_dim/, (name) => job(LABELS[name])],

    [/--to (merged|peft|vllm)(?: or (merged))?/, (_, ...names) => exported(names.filter(Boolean).map((name) => EXPORTS[name]).join(" or "))],
    [/Lower the batch size/, () => "Lower the most new tokens, or score shorter rows"],
    [/ Score the server with .*/, () => null],
  ];
  return [rewrite(text, rules), SERVERS_OWN.test(text?.replace(USERS_TEXT, "")) && " Changes to the server itself are for whoever runs it."];
}

const sorted = ({ gpus, settings = "" }) => [gpus, ...settings.split(/\s+/).filter(Boolean).sort()].join(" ");

/** Add a message's settings to those that the job has. One that it sets to null is taken away, and a layout replaces the job's. */
function applied({ settings = "" }, message) {
  const advised = message.match(new RegExp(ASSIGNED, "g")) ?? [];
  const hasLayout = advised.some((word) => LAYOUT.test(word));
  const words = [...settings.split(/\s+/).filter((word) => word && !(hasLayout && LAYOUT.test(word))), ...advised];
  const { "parallel.processes": gpus, ...others } = Object.fromEntries(words.map((word) => word.split("=")));
  const kept = Object.entries(others).filter(([, value]) => value !== "null");
  return { ...(gpus && { gpus }), settings: kept.map((pair) => pair.join("=")).join(" ") };
}

/** A match neither begins nor ends inside a longer name or a path. */
const wholeWords = (pattern) => new RegExp(String.raw`(?:(?<![\w./-])|(?!\w))(?:${pattern.source ?? pattern})(?:(?![\w/]|\.\w)|(?<![\w=]))`, "g");

/** Earlier rules take their matches first. */
function rewrite(text, [rule, ...others]) {
  if (!rule || !text) return [text];
  const [parts, [pattern, replace]] = [[], rule];
  let end = 0;
  for (const found of text.matchAll(wholeWords(pattern))) {
    parts.push(rewrite(text.slice(end, found.index), others), replace(...found));
    end = found.index + found[0].length;
  }
  return [parts, rewrite(text.slice(end), others)];
}

/** Notes on which files were read, and which columns if the user chose those, would read like complaints. */
export const isWorthSaying = (note, choseColumns) => !/^Read .* from /s.test(note) && !(choseColumns && note.includes("these columns are not read"));
