// The fields of a new job, and the request that they stand for. A query holds their values, so an address restores them.
import { MOST_GPUS } from "./advice.js";
import { chooser, fullName } from "./choices.js";
import { parseSettings, settingsOf, withSettings } from "./columns.js";
import { fill, h } from "./dom.js";
import { methodName, METRICS } from "./jobs.js";
import { field, link, options } from "./widgets.js";

const RATES = { dpo: 9e-6, all_weights: 1e-5, other: 1e-4 };
const [SKIPPED, PATIENCE] = [5, 10];
const whole = (value, max, more) => h("input", { type: "number", value, min: 1, max, required: true, ...more });

/** The query that fills the form as this job was made. */
export function formOf({ dataset, config, name, hyperparameters: given, dataset_parameters, custom_fields }) {
  const { "train.patience_epochs": patience, "parallel.processes": gpus, ...settings } = settingsOf(custom_fields);
  const values = {
    ...{ dataset, config, name, patience, gpus, training: given.training_type, finetuning: given.finetuning_type, teacher: given.distillation?.teacher },
    ...{ epochs: given.epochs, batch: given.batch_size, rate: given.learning_rate, seed: given.seed, rank: given.lora?.adapter_dim, alpha: given.lora?.alpha },
    ...{ reward: given.grpo?.reward?.[0], answers: given.grpo?.num_generations_per_prompt, length: given.grpo?.max_new_tokens },
    steps: given.max_steps > 0 ? given.max_steps : null,
    skipped: Number((100 * (dataset_parameters?.max_skipped ?? SKIPPED / 100)).toPrecision(6)),
    settings: Object.entries(settings).map((pair) => pair.join("=")).join(" "),
  };
  return Object.fromEntries(Object.entries(values).filter(([, value]) => value || value === 0));
}

export function jobFields({ configs, datasets, targets }, query) {
  const [config, dataset, teacher] = [chooser(configs, query.get("config")), chooser(datasets, query.get("dataset")), chooser(targets, query.get("teacher"))];
  const [method, reward] = [h("select"), h("select", options(Object.entries(METRICS), query.get("reward")))];
  let ownRate = query.has("rate");
  const inputs = {
    name: h("input", { maxlength: 400, placeholder: "Optional" }),
    ...{ epochs: whole(3, 1e6), batch: whole(16, 1e5), rank: whole(32, 4096), alpha: whole(32, 1e6), patience: whole(PATIENCE, 1e6) },
    ...{ answers: whole(8, 1024, { min: 2 }), length: whole(512, 2 ** 17) },
    steps: whole(null, 1e9, { required: false, placeholder: "No limit" }),
    gpus: whole(null, Math.min(MOST_GPUS, 1e4), { required: false, placeholder: "The model's usual number" }),
    seed: whole(0, 2 ** 53, { min: 0 }),
    skipped: h("input", { type: "number", step: "any", min: 0, max: 100, value: SKIPPED, required: true }),
    rate: h("input", { required: true, spellcheck: "false", oninput: () => (ownRate = true) }), // a number's arrow keys would step it by 1
    settings: h("input", { spellcheck: "false", placeholder: "Optional" }),
  };
  for (const [key, input] of Object.entries(inputs)) if (query.has(key)) input.value = query.get(key);
  const { name, epochs, batch, rank, alpha, patience, answers, length, steps, gpus, seed, skipped, rate, settings } = inputs;
  const adapterFields = [field("LoRA rank", rank), field("LoRA alpha", alpha)];
  const teacherField = field("Teacher", teacher);
  const rewardField = field("Reward", reward, "A sampled answer gets 1 if this metric finds it the same as the row's answer, and otherwise 0.");
  const samplingFields = h("div.fields", field("Answers per prompt", answers), field("Longest answer, tokens", length));

  const offered = () => (configs.find((one) => fullName(one) === config.value) ?? configs[0]).training_options;
  const chosen = () => offered().find((option) => methodName(option) === method.value);

  function offerMethods() {
    const names = offered().map(methodName);
    const usual = offered().filter(({ training_type }) => training_type === (query.get("training") ?? "sft"));
    const first = usual.find(({ finetuning_type }) => finetuning_type === (query.get("finetuning") ?? "lora")) ?? usual[0] ?? offered()[0];
    const wanted = names.includes(method.value) ? method.value : methodName(first);
    fill(method, options(names.map((label) => [label, label])));
    method.value = wanted;
    followMethod();
  }

  function followMethod() {
    const { training_type, finetuning_type } = chosen();
    if (!ownRate) rate.value = (RATES[training_type] ?? RATES[finetuning_type] ?? RATES.other).toExponential();
    for (const one of adapterFields) one.hidden = one.lastChild.disabled = finetuning_type === "all_weights";
    teacherField.hidden = teacher.disabled = training_type !== "distillation";
    rewardField.hidden = samplingFields.hidden = reward.disabled = answers.disabled = length.disabled = training_type !== "grpo";
  }

  function values() {
    const { training_type: training, finetuning_type: finetuning } = chosen();
    const changed = Object.entries(inputs).filter(([, input]) => (input === rate ? ownRate : input.value !== input.defaultValue));
    const typed = Object.fromEntries(changed.map(([key, { value }]) => [key, value]));
    const lost = (select, key) => select.value || query.get(key);
    return { dataset: lost(dataset, "dataset"), config: lost(config, "config"), training, finetuning, ...(!teacher.disabled && { teacher: teacher.value }), ...(!reward.disabled && { reward: reward.value }), ...typed };
  }

  function request() {
    const { training_type, finetuning_type } = chosen();
    rate.setCustomValidity(rate.value > 0 && rate.value <= 1 ? "" : "Give a number above 0 and up to 1, such as 2e-4.");
    const hyperparameters = {
      training_type,
      finetuning_type,
      epochs: epochs.valueAsNumber,
      batch_size: batch.valueAsNumber,
      learning_rate: Number(rate.value),
      seed: seed.valueAsNumber,
      ...(steps.value && { max_steps: steps.valueAsNumber }),
      ...(!rank.disabled && { lora: { adapter_dim: rank.valueAsNumber, alpha: alpha.valueAsNumber } }),
      ...(!teacher.disabled && { distillation: { teacher: teacher.value } }),
      ...(!reward.disabled && { grpo: { reward: [reward.value], num_generations_per_prompt: answers.valueAsNumber, max_new_tokens: length.valueAsNumber } }),
    };
    const others = {
      ...parseSettings(settings.value.split(/\s+/)),
      ...(patience.valueAsNumber !== PATIENCE && { "train.patience_epochs": patience.value }),
      ...(gpus.value && { "parallel.processes": gpus.value }),
    };
    return {
      ...(name.value.trim() && { name: name.value.trim() }),
      config: config.value,
      dataset: dataset.value,
      ...(skipped.valueAsNumber !== SKIPPED && { dataset_parameters: { max_skipped: skipped.valueAsNumber / 100 } }),
      ...(Object.keys(others).length > 0 && { custom_fields: withSettings({}, others) }),
      hyperparameters,
    };
  }

  config.addEventListener("input", offerMethods);
  method.addEventListener("input", followMethod);
  offerMethods();
  const more = [
    [adapterFields, field("Most steps", steps), field("Seed", seed), field("GPUs", gpus), field("Most bad rows to skip, %", skipped)],
    field("Other settings", settings, "As a message advises, such as train.recompute=full."),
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
    h("details", { open: ["steps", "gpus", "settings"].some((key) => query.has(key)) || skipped.valueAsNumber !== SKIPPED }, h("summary", "More"), h("div.pair", more)),
  ];
  return { elements, request, values };
}
