// What the pages read from a job of the public API.
import { shortName } from "./format.js";

export const JOBS = "v1/customization/jobs";

export const jobKey = (job) => `job/${job.id}`;
export const jobPath = (key) => (key.startsWith("job/") ? `${JOBS}/${encodeURIComponent(key.slice(4))}` : null);
export const resultsPath = (job) => `_console/jobs/${job.id}`;
export const jobName = (job) => job.name || shortName(job.output_model.replace(`@${job.id}`, ` ${job.id.slice(-4)}`));
export const hasEnded = (job) => ["completed", "failed", "cancelled"].includes(job.status);

/** The last entry of its status's log: what it waits for, or why it failed. */
export const latestWord = (job) => job.status_details.status_logs.at(-1);

/** The API calls a job running while it waits to start its command again. */
export function jobState({ status, status_details: { status_logs } }) {
  const last = status_logs.findLast(({ message }) => !/^Waiting$|Created$/.test(message));
  return status === "running" && last?.message === "Restarting" ? "restarting" : status;
}

/** What a job validates by, with the last such figure in training and the best in validation. */
export function figuresOf({ hyperparameters, status_details: details }) {
  const measure = hyperparameters.training_type === "grpo" ? "reward" : "loss";
  return { measure, [measure]: details[`last_train_${measure}`], best_validation: details[`val_${measure}`] };
}

export const METRICS = {
  auto: "Chosen from the answers",
  exact: "Exact text",
  label: "Classes",
  json: "JSON, field by field",
  number: "Numbers",
  boxed: "The last \\boxed{…}",
  tatqa: "TAT-QA",
};

export const TRAINING = { sft: "Supervised", dpo: "DPO", distillation: "Distillation", grpo: "GRPO" };
const WEIGHTS = { lora: "LoRA", lora_merged: "LoRA, merged", all_weights: "all weights" };

export const isOffered = ({ training_type, finetuning_type }) => training_type in TRAINING && finetuning_type in WEIGHTS;
export const notOffered = (method) => `This model's config does not offer ${method}. Choose another model or method, or have it added to the config's training_options.`;
export const methodName = ({ training_type, finetuning_type }) => `${TRAINING[training_type]}, ${WEIGHTS[finetuning_type]}`;
