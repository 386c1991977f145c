// The server's catalogue: enabling a model, and setting the longest row that it trains on.
import { advice } from "./advice.js";
import { everything, patch } from "./api.js";
import { fullName } from "./choices.js";
import { h } from "./dom.js";
import { compact, shortName } from "./format.js";
import { poll } from "./polling.js";
import { attempt, confirmed, empty, heading, state, table } from "./widgets.js";

const CATALOGUE = "v1/customization";

export async function modelsPage(page, _, signal) {
  const [trouble, list] = [h("div.stack"), table({ Model: null, Parameters: "number optional", State: null, "Longest row, tokens": "number", "": "least" })];
  list.element.classList.add("card");
  page.append(heading("Models", { below: "A change here holds for everyone who uses this server." }), trouble, list.element);
  const change = (path, changes) => attempt(trouble, "The model was not changed", () => patch(`${CATALOGUE}/${path}`, changes).then(refresh));

  function cells({ target, ...config }) {
    const name = shortName(fullName(config));
    const onchange = ({ target: input }) => input.reportValidity() && change(`configs/${fullName(config)}`, { max_seq_length: input.valueAsNumber });
    const longest = h("input", { type: "number", min: 1, required: true, value: config.max_seq_length, id: `longest-${name}`, "aria-label": `Longest row of ${name}`, onchange });
    const size = `The server downloads its ${compact(target.num_parameters)} parameters, unless it has them.`;
    const onclick = async () => (await confirmed(`Enable ${name}?`, size, "Enable it", "Not now")) && change(`targets/${fullName(target)}`, { enabled: true });
    const enable = h("button.small", { onclick, "aria-label": `Enable ${name}` }, target.enabled ? "Try again" : "Enable");
    const status = [state({ state: target.enabled ? target.status : "disabled" }), target.enabled && h("small", advice(target.status_detail))];
    return [name, compact(target.num_parameters), status, longest, (!target.enabled || target.status === "failed") && enable];
  }

  async function refresh() {
    const lists = [true, false].map((enabled) => everything(`${CATALOGUE}/configs`, { "filter[target_enabled]": enabled, sort: "created_at" }, signal));
    const configs = (await Promise.all(lists)).flat().filter(({ target }) => target.name);
    if (configs.length) list.show(configs.map(cells));
    else list.element.replaceWith(empty("The catalogue is empty", "Whoever runs this server names its models with --models."));
    return configs.length > 0;
  }

  await poll(signal, 2, refresh);
}
