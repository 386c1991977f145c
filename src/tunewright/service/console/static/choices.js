// What a job can be made of.
import { everything } from "./api.js";
import { h } from "./dom.js";
import { shortName } from "./format.js";
import { isOffered } from "./jobs.js";
import { empty, link, options } from "./widgets.js";

export const fullName = ({ namespace, name }) => `${namespace}/${name}`;
export const datasets = (signal) => everything("v1/datasets", { sort: "-created_at" }, signal);
export const targets = (signal) => everything("v1/customization/targets", { "filter[enabled]": true }, signal);

/** Those of enabled models, with only the options that can be trained here. */
export async function configs(signal) {
  const found = await everything("v1/customization/configs", { "filter[target_enabled]": true, sort: "created_at" }, signal);
  return found
    .map((config) => ({ ...config, training_options: config.training_options.filter(isOffered) }))
    .filter((config) => config.training_options.length);
}

/** If `chosen` has gone, nothing is chosen in its place. */
export function chooser(objects, chosen) {
  const names = objects.map(fullName);
  const gone = Boolean(chosen) && !names.includes(chosen) && h("option", { value: "", selected: true }, `${shortName(chosen)} is not on this server. Choose another.`);
  return h("select", { required: true }, gone, options(names.map((name) => [name, shortName(name)]), chosen));
}

export const noModels = () => empty("No model is enabled", "A job needs a base model.", h("a.button.primary", { href: link("models") }, "Enable one"));
