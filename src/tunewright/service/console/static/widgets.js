// The parts that pages share.
import { fill, h, newId } from "./dom.js";
import { loss } from "./format.js";

export const link = (page, query = {}) => `#/${page}?${new URLSearchParams(query)}`.replace(/\?$/, "");

/** Change the page's query in place, so that Back and a reload restore it. An empty value removes its key. */
export function remember(changes) {
  const [page, before] = location.hash.slice(2).split("?");
  const query = new URLSearchParams(before);
  for (const [key, values] of Object.entries(changes)) {
    query.delete(key);
    for (const value of [values].flat()) if (value) query.append(key, value);
  }
  const hash = link(page, query);
  if (hash !== location.hash) history.replaceState(null, "", hash);
}

/** Do something that may be refused. `place` shows the refusal until the next attempt. Returns whether it was done. */
export async function attempt(place, title, work) {
  fill(place);
  try {
    await work();
    return true;
  } catch (error) {
    fill(place, failure(title, error.message));
    return false;
  }
}

export function heading(title, { beside, below, actions } = {}) {
  document.title = `${title} · Tunewright`;
  return h("div.row.heading", h("div", h("div.row", h("h1", title), beside), below && h("p", below)), h("div.row", actions));
}

const STATES = {
  created: ["Queued"],
  pending: ["Queued"],
  starting: ["Starting", "busy"],
  running: ["Running", "busy"],
  completed: ["Completed", "good"],
  failed: ["Failed", "bad"],
  damaged: ["Damaged", "bad"],
  cancelling: ["Cancelling", "warning"],
  cancelled: ["Cancelled"],
  stopped: ["Stopped"],
  silent: ["No news", "warning"],
  killed: ["Killed", "bad"],
  restarting: ["Restarting", "warning"],
  waiting: ["Queued"],
  stopping: ["Stopping", "warning"],
  done: ["Ready"],
  published: ["Published"],
  ready: ["Ready", "good"],
  downloading: ["Downloading", "busy"],
  disabled: ["Disabled"],
};

export const toneOf = ({ helped, before, after, measure }) => (helped ? "good" : (measure === "reward" ? after < before : after > before) ? "bad" : "warning");

/** A run's loss or reward, in a column that may hold both. */
export const measured = ({ measure }, value) => [loss(value), measure === "reward" && Number.isFinite(value) && h("small", "reward")];

/** A run that has completed is a success only if its verdict does not say otherwise. */
function labelled({ state: name, verdict }) {
  const isInVain = name === "completed" && verdict?.helped === false;
  return isInVain ? ["Did not help", toneOf(verdict)] : (STATES[name] ?? [name]);
}

export const stateName = (run) => labelled(run)[0];
export const state = (run) => h("span.state", { class: labelled(run)[1] }, stateName(run));

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);
export const notice = (tone, title, text) => h("div.notice", { class: tone, role: "status" }, h("strong", title), text);
export const failure = (title, text) => h("div.notice.bad", { role: "alert" }, h("strong", title), text);
export const waiting = (text) => h("p.waiting", { role: "status" }, h("span", text));
export const empty = (title, text, action) => h("div.card.empty", h("h2", title), h("p", text), action);
export const notes = (lines = []) => lines.length > 0 && h("ul.notes", lines.map((line) => h("li", line)));
export const bar = (label, value, max, tone) => h("progress", { "aria-label": label, value, max, class: tone });

/** Each entry is a label, a value and perhaps a unit. */
export const stats = (...entries) =>
  h("dl.stats", entries.filter(Boolean).map(([label, value, unit]) => h("div", h("dt", label), h("dd", value, " ", h("small", unit)))));

export const facts = (entries) =>
  h("dl.facts", Object.entries(entries).map(([label, value]) => (value ? [h("dt", label), h("dd", value)] : null)));

/** `columns` maps each heading to its cells' classes. `show` takes the rows, each a list of cells. */
export function table(columns, titled = (title) => title) {
  const classes = Object.values(columns);
  const body = h("tbody");
  const head = h("tr", Object.keys(columns).map((name, index) => h("th", { scope: "col", class: classes[index] }, titled(name))));
  const element = h("div.table", h("table", h("thead", head), body));
  const show = (rows) => {
    fill(body, rows.map((cells) => h("tr", cells.map((cell, index) => h("td", { class: classes[index] }, cell)))));
    return element;
  };
  return { element, show };
}

export function field(label, control, hint) {
  control.id ||= newId();
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h("div.field", h("label", { for: control.id }, label), control, hint && h("small", { id: `${control.id}-hint` }, hint));
}

export function inlineField(label, control) {
  const element = field(label, control);
  element.classList.add("inline");
  return element;
}

/** Each choice is a value and its label. */
export const options = (choices, chosen) => choices.map(([value, label]) => h("option", { value, selected: value === chosen }, label));

/** Text to copy. A page served over plain HTTP has no clipboard, so the text is selected instead. */
export function code(text) {
  const block = h("pre.text", { tabindex: 0 }, text);
  const copy = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(text);
      target.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(block);
    }
  };
  return h("div.stack", block, h("div", h("button.small", { type: "button", onclick: copy }, "Copy")));
}

export function confirmed(question, consequence, yes, no) {
  return new Promise((resolve) => {
    const choice = (label, value) => h("button", { class: value && "bad", onclick: () => dialog.close(value) }, label);
    const onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    const content = h("div.stack", h("h2", question), h("p.muted", consequence), h("div.row", choice(no, ""), choice(yes, "yes")));
    const dialog = h("dialog", { "aria-label": question, onclose }, content);
    document.body.append(dialog);
    dialog.showModal();
  });
}
