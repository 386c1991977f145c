// The fields of a new job, and the request that they stand for. A query holds their values, so an address restores them.
import { MOST_GPUS } from "./advice.js";
import { chooser, fullName } from "./choices.js";
import { parseSettings, withSettings } from "./columns.js";
import { fill, h } from "./dom.js";
import { methodName, METRICS, notOffered } from "./jobs.js";
import { field, link, options } from "./widgets.js";

const RATES = { dpo: 9e-6, all_weights: 1e-5, other: 1e-4 };
const [SKIPPED, PATIENCE] = [5, 10];
const whole = (value, max, more) => h("input", { type: "number", value, min: 1, max, required: true, ...more });

const SECTION = /^\s*(lora|sft|dpo|distillation|grpo)\./;

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/** Put lines of NAME=VALUE in a request, and return the names that it already has. */
function addOthers(job, lines) {
  const repeated = [];
  for (const [name, text] of Object.entries(parseSettings(lines))) {
    const path = (name.startsWith("dataset_parameters.") ? name : `hyperparameters.${name}`).split(".");
    const key = path.pop();
    const section = path.reduce((outer, part) => (outer[part] = { ...outer[part] }), job);
    if (Object.hasOwn(section, key)) repeated.push(name);
    section[key] = parsed(text);
  }
  return repeated;
}

/** Several rewards, which a job from the API may have, are one more choice. */
function rewardChooser(chosen) {
  const several = chosen && !(chosen in METRICS) ? [[chosen, chosen.split(",").map((name) => METRICS[name] ?? name).join(" + ")]] : [];
  return h("select", options([...Object.entries(METRICS), ...several], chosen));
}

export function jobFields({ configs, datasets, targets }, query) {
  const [config, dataset, teacher] = [chooser(configs, query.get("config")), chooser(datasets, query.get("dataset")), chooser(targets, query.get("teacher"))];
  const [method, reward] = [h("select"), rewardChooser(query.get("reward"))];
  let ownRate = query.has("rate");
  let chosen = { training_type: query.get("training"), finetuning_type: query.get("finetuning") };
  let setAside = []; // other hyperparameters, of methods that are not chosen now
  const inputs = {
    name: h("input", { maxlength: 400, placeholder: "Optional" }),
    ...{ epochs: whole(3, 1e6, { placeholder: "No limit" }), batch: whole(16, 1e5), rank: whole(32, 4096), alpha: whole(32, 1e6), patience: whole(PATIENCE, 1e6) },
    ...{ answers: whole(8, 1024, { min: 2 }), length: whole(512, 2 ** 17) },
    temperature: h("input", { type: "number", step: "any", min: 0, max: 100, value: 1, required: true }),
    steps: whole(null, 1e9, { required: false, placeholder: "No limit" }),
    gpus: whole(null, Math.min(MOST_GPUS, 1e4), { required: false, placeholder: "The model's usual number" }),
    seed: whole(0, 2 ** 53, { min: 0 }),
    skipped: h("input", { type: "number", step: "any", min: 0, max: 100, value: SKIPPED, required: true }),
    rate: h("input", { required: true, spellcheck: "false", oninput: () => (ownRate = true) }), // a number's arrow keys would step it by 1
    settings: h("input", { spellcheck: "false", placeholder: "Optional" }),
    others: h("textarea", { rows: 3, spellcheck: "false", placeholder: "Optional" }),
  };
  for (const [key, input] of Object.entries(inputs)) if (query.has(key)) input.value = query.get(key);
  const { name, epochs, batch, rank, alpha, patience, answers, length, temperature, steps, gpus, seed, skipped, rate, settings, others } = inputs;
  const adapterFields = [field("LoRA rank", rank), field("LoRA alpha", alpha)];
  const teacherField = field("Teacher", teacher);
  const rewardField = field("Reward", reward, "A sampled answer gets 1 if this metric finds it the same as the row's answer, and otherwise 0.");
  const samplingFields = h("div.fields", field("Answers per prompt", answers), field("Longest answer, tokens", length), field("Temperature", temperature));

  const offered = () => (configs.find((one) => fullName(one) === config.value) ?? configs[0]).training_options;
  const otherLines = () => others.value.split("\n").filter((line) => line.trim());

  /** If the config lacks the method that was asked for, no other is chosen in its place. */
  function offerMethods() {
    const fitting = offered().filter((option) => ["training_type", "finetuning_type"].every((key) => !chosen[key] || option[key] === chosen[key]));
    const supervised = fitting.filter(({ training_type }) => training_type === "sft");
    const usual = supervised.length ? supervised : fitting;
    const asked = { training_type: chosen.training_type ?? "sft", finetuning_type: chosen.finetuning_type ?? "lora" };
    chosen = usual.find(({ finetuning_type }) => finetuning_type === "lora") ?? usual[0] ?? asked;
    const label = methodName(chosen);
    fill(method, options([...(usual.length ? [] : [[label, `${label} (not offered)`]]), ...offered().map(methodName).map((name) => [name, name])]));
    method.value = label;
    method.setCustomValidity(usual.length ? "" : notOffered(label));
    followMethod();
  }

  function chooseMethod() {
    chosen = offered().find((option) => methodName(option) === method.value);
    offerMethods();
  }

  function followMethod() {
    const { training_type, finetuning_type } = chosen;
    if (!ownRate) rate.value = (RATES[training_type] ?? RATES[finetuning_type] ?? RATES.other).toExponential();
    for (const one of adapterFields) one.hidden = one.lastChild.disabled = finetuning_type === "all_weights";
    teacherField.hidden = teacher.disabled = training_type !== "distillation";
    rewardField.hidden = samplingFields.hidden = reward.disabled = answers.disabled = length.disabled = temperature.disabled = training_type !== "grpo";
    const applies = (line) => [undefined, training_type, !rank.disabled && "lora"].includes(line.match(SECTION)?.[1]);
    const lines = [...otherLines(), ...setAside];
    [others.value, setAside] = [lines.filter(applies).join("\n"), lines.filter((line) => !applies(line))];
  }

  function values() {
    const { training_type: training, finetuning_type: finetuning } = chosen;
    const changed = Object.entries(inputs).filter(([, input]) => (input === rate ? ownRate : input.value !== input.defaultValue));
    const typed = Object.fromEntries(changed.map(([key, { value }]) => [key, value]));
    const lost = (select, key) => select.value || query.get(key);
    return { dataset: lost(dataset, "dataset"), config: lost(config, "config"), training, finetuning, ...(!teacher.disabled && { teacher: teacher.value }), ...(!reward.disabled && { reward: reward.value }), ...typed };
  }

  function request() {
    const { training_type, finetuning_type } = chosen;
    rate.setCustomValidity(rate.value > 0 && rate.value <= 1 ? "" : "Give a number above 0 and up to 1, such as 2e-4.");
    epochs.required = !steps.value;
    const sampling = { num_generations_per_prompt: answers.valueAsNumber, max_new_tokens: length.valueAsNumber, generation_temperature: temperature.valueAsNumber };
    const hyperparameters = {
      training_type,
      finetuning_type,
      ...(epochs.value && { epochs: epochs.valueAsNumber }),
      batch_size: batch.valueAsNumber,
      learning_rate: Number(rate.value),
      seed: seed.valueAsNumber,
      ...(steps.value && { max_steps: steps.valueAsNumber }),
      ...(!rank.disabled && { lora: { adapter_dim: rank.valueAsNumber, alpha: alpha.valueAsNumber } }),
      ...(!teacher.disabled && { distillation: { teacher: teacher.value } }),
      ...(!reward.disabled && { grpo: { reward: reward.value.split(","), ...sampling } }),
    };
    const own = {
      ...parseSettings(settings.value.split(/\s+/)),
      ...(patience.valueAsNumber !== PATIENCE && { "train.patience_epochs": patience.value }),
      ...(gpus.value && { "parallel.processes": gpus.value }),
    };
    const job = {
      ...(name.value.trim() && { name: name.value.trim() }),
      config: config.value,
      dataset: dataset.value,
      ...(skipped.valueAsNumber !== SKIPPED && { dataset_parameters: { max_skipped: skipped.valueAsNumber / 100 } }),
      ...(Object.keys(own).length > 0 && { custom_fields: withSettings({}, own) }),
      hyperparameters,
    };
    const [repeated] = addOthers(job, otherLines());
    others.setCustomValidity(repeated ? `${repeated} has a field of its own. Set it there.` : "");
    return job;
  }

  config.addEventListener("input", offerMethods);
  method.addEventListener("input", chooseMethod);
  offerMethods();
  const more = [
    [adapterFields, field("Most steps", steps), field("Seed", seed), field("GPUs", gpus), field("Most bad rows to skip, %", skipped)],
    field("Other settings", settings, "As a message advises, such as train.recompute=full."),
    field("Other hyperparameters", others, "One of the API's on each line, such as warmup_steps=10."),
  ];
  const elements = [
    field("Dataset", dataset, !dataset.value && h("a", { href: link("datasets") }, "Add a dataset")),
    field("Model", config),
    field("Method", method),
    teacherField,
    rewardField,
    samplingFields,
    h("div.fields", field("Epochs", epochs), field("Rows a step", batch), field("Learning rate", rate)),
    field("Stop early after", patience, "This many epochs without a better validation. The best step is always the one published."),
    field("Name", name),
    h("details", { open: ["steps", "gpus", "settings", "others"].some((key) => query.has(key)) || skipped.valueAsNumber !== SKIPPED }, h("summary", "More"), h("div.pair", more)),
  ];
  return { elements, request, values };
}
