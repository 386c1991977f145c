// Choosing what each column of a dataset is for, beside a row as a job would read it. The choices are `data.` settings.
import { advice } from "./advice.js";
import { post } from "./api.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { failure, field, notice, options, table } from "./widgets.js";

const ROLES = {
  "": "Not read",
  prompt: "Question",
  completion: "Answer",
  system: "System prompt",
  reasoning: "Reasoning",
  images: "Image",
  videos: "Video",
  chosen: "Preferred answer",
  rejected: "Rejected answer",
  messages: "Whole conversation",
  text: "Plain text",
};
const TEMPLATES = { prompt: "data.user_template", completion: "data.completion_template" };
const SPEAKERS = { reference: "Reference, for the reward", system: "System", user: "User", assistant: "Assistant", tool: "Tool", rejected: "Rejected answer", text: "Text" };
const [OURS, MAPPING] = ["tunewright.", "data.columns."];

const rekeyed = (object, rename) => Object.fromEntries(Object.entries(object ?? {}).map(([key, value]) => [rename(key), value]).filter(([key]) => key));
export const settingsOf = (fields) => rekeyed(fields, (key) => key.startsWith(OURS) && key.slice(OURS.length));
export const withSettings = (fields, settings) => ({ ...rekeyed(fields, (key) => !key.startsWith(OURS) && key), ...rekeyed(settings, (key) => OURS + key) });
export const parseSettings = (words) => Object.fromEntries(words.filter(Boolean).map((word) => [word.split("=")[0].trim(), word.split("=").slice(1).join("=").trim()]));

const plain = (name) => name.trim().toLowerCase().replace(/[\s-]+/g, "_");

/** Several columns make a labelled question, or an answer in JSON, which is scored field by field. */
function templateOf(role, names) {
  if (names.length < 2) return names.map((name) => `{${name}}`).join("");
  if (role === "prompt") return names.map((name) => `${name}: {${name}}`).join("\n");
  return `{{${names.map((name) => `${JSON.stringify(name)}: "{${name}}"`).join(", ")}}}`;
}

function roleIn(settings, name) {
  const quoted = (template = "") => [...template.matchAll(/\{([^{}]+)\}/g)].map((found) => plain(found[1]));
  const templated = Object.keys(TEMPLATES).find((role) => quoted(settings[TEMPLATES[role]]).includes(plain(name)));
  const mapping = Object.keys(settings).find((key) => key.startsWith(MAPPING) && settings[key].split(",").map(plain).includes(plain(name)));
  return templated ?? mapping?.slice(MAPPING.length);
}

/** Give a role other columns. A template that the user has edited keeps its own words. */
function assign(settings, role, before, after) {
  const key = TEMPLATES[role];
  const old = settings[key];
  delete settings[key];
  delete settings[MAPPING + role];
  if (!key || !after.length || after.some((name) => /[{}:!]/.test(name))) settings[MAPPING + role] = after.join(",");
  else if (!old || old === templateOf(role, before)) settings[key] = templateOf(role, after);
  else {
    const kept = before.filter((name) => !after.includes(name)).reduce((text, name) => text.replaceAll(`{${name}}`, ""), old);
    settings[key] = [kept, ...after.filter((name) => !before.includes(name)).map((name) => `{${name}}`)].join("\n");
  }
}

/** `onchange` gets the settings after each edit, and `save` stores them. */
export function columnChooser(rows, first, { form, onchange, save, signal }) {
  let [settings, at, asking] = [{ ...first }, 0, null];
  const names = [...new Set(rows.flatMap(({ cells }) => cells.map(([name]) => name)))];
  const selects = names.map((name) => h("select", { "aria-label": `Role of ${name}`, onchange: () => choose(name) }, options(Object.entries(ROLES))));
  const [roles, examples] = [new Map(), names.map(() => h("span.muted.example"))];
  const texts = Object.fromEntries([...Object.values(TEMPLATES), "data.system"].map((key) => [key, h("textarea", { rows: 2, oninput: read })]));
  const mappings = h("textarea", { rows: 2, spellcheck: "false", oninput: read });
  const [preview, place, refusal] = [h("div.stack", { "aria-live": "polite" }), h("small"), h("div.stack")];
  const button = h("button.primary", { onclick: () => save(settings).then(() => fill(refusal), (error) => fill(refusal, failure("The columns were not saved", error.message))) }, "Save and check");

  function choose(name) {
    const role = selects[names.indexOf(name)].value;
    const having = (wanted) => names.filter((other) => roles.get(other) === wanted);
    for (const changed of [roles.get(name), role].filter(Boolean)) {
      assign(settings, changed, having(changed), names.filter((other) => (other === name ? role : roles.get(other)) === changed));
    }
    roles.set(name, role);
    write();
  }

  function read() {
    const written = Object.entries(texts).map(([key, { value }]) => [key, value]).filter(([, value]) => value.trim());
    settings = { ...parseSettings(mappings.value.split("\n")), ...Object.fromEntries(written) };
    refresh();
  }

  function write() {
    for (const [key, input] of Object.entries(texts)) input.value = settings[key] ?? "";
    mappings.value = Object.entries(settings).filter(([key]) => !(key in texts)).map((pair) => pair.join("=")).join("\n");
    refresh();
  }

  function showRoles(read = {}) {
    names.forEach((name, index) => {
      const role = roleIn(settings, name) ?? (Object.hasOwn(read, name) && read[name]) ?? "";
      if (role && !(role in ROLES) && selects[index].lastChild.value !== role) selects[index].append(...options([[role, role]]));
      roles.set(name, (selects[index].value = role || ""));
    });
  }

  async function refresh() {
    asking?.abort();
    const current = AbortSignal.any([signal, (asking = new AbortController()).signal]);
    const cells = new Map(rows[at].cells);
    onchange(settings);
    fill(place, `Line ${count(rows[at].line)}`);
    names.forEach((name, index) => fill(examples[index], cells.get(name)?.slice(0, 200)));
    const body = { cells: Object.fromEntries(cells), custom_fields: withSettings({}, settings), pairs: form().training === "dpo", prompts: form().training === "grpo" };
    const found = await post("_console/row", body, current).catch((error) => ({ problem: error.message }));
    if (current.aborted) return;
    showRoles(found.read);
    button.disabled = Boolean(found.invalid);
    const unchosen = !found.invalid && /none is known as/.test(found.problem);
    if (unchosen) fill(preview, notice("busy", "Choose a question and an answer", "Several columns may make up each of them."));
    else if (found.problem) fill(preview, notice("warning", found.invalid ? "These choices cannot be used" : "This row would be skipped", advice(found.problem, form())));
    else fill(preview, found.turns.map(([role, text, hasLoss]) => h("div", h("small", SPEAKERS[role] ?? role), h("pre.text.tokens", hasLoss ? h("mark", text) : text))));
  }

  const reset = h("button", { onclick: () => write((settings = {})) }, "Reset");
  const next = h("button.small", { hidden: rows.length < 2, onclick: () => refresh((at = (at + 1) % rows.length)) }, "Next row");
  const list = table({ Column: "tight", Example: "optional", "Read as": "least" }).show(names.map((name, index) => [name, examples[index], selects[index]]));
  const templates = h(
    "div.stack",
    field("Question's template", texts[TEMPLATES.prompt], "A column's name in braces stands for its text. Write a brace itself twice."),
    field("Answer's template", texts[TEMPLATES.completion]),
    field("System prompt", texts["data.system"], "For rows that have none. The base model gets it too when they are compared."),
    field("Other column settings", mappings, "One data.columns.FIELD=NAME on each line."),
  );
  const shown = h("section.stack", { "aria-label": "Preview" }, h("div.row.spread", h("h3", "Preview"), h("div.row", place, next)), preview);
  showRoles();
  write();
  return h("div.stack", list, h("div.pair.top-aligned", templates, shown), refusal, h("div.row", button, reset));
}
