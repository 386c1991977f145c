// The same question to the base model and the tuned one, side by side.
import { advice } from "./advice.js";
import { get } from "./api.js";
import { chat } from "./chat.js";
import { fill, h } from "./dom.js";
import { dataUrl } from "./files.js";
import { shortName } from "./format.js";
import { hasEnded, jobName } from "./jobs.js";
import { empty, failure, field } from "./widgets.js";

export function askPanel(signal) {
  const element = h("div.stack");

  let shown = null;

  async function show({ job, results }) {
    if (shown === job.status) return; // a question may be half typed
    if (job.status === "completed") {
      const { images } = await get("_console/abilities", { target: job.config_snapshot.base_model }, signal);
      element.replaceChildren(...comparison(job, results, images, signal));
    } else if (hasEnded(job)) {
      fill(element, empty("Nothing to compare", "This job did not finish, so it published no model."));
    } else {
      fill(element, empty("Not yet", "When the job has finished, you can ask the base model and the tuned one side by side."));
    }
    shown = job.status;
  }

  return { element, show };
}

function comparison(job, prompting, takesImages, leaving) {
  const base = job.config_snapshot.base_model;
  const sides = [side("Base", base, shortName(base)), side("Tuned", job.output_model, jobName(job))];
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit();
  const question = h("textarea", { rows: 3, required: true, onkeydown }, prompting.user_template);
  const system = h("textarea", { rows: 2 }, prompting.system);
  const longest = h("input", { type: "number", min: 1, value: 256, required: true });
  const image = takesImages && imageChoice();
  const button = h("button.primary", "Ask both");
  const stop = h("button", { type: "button", hidden: true, onclick: () => asking.abort() }, "Stop");
  const more = h("details", h("summary", "More"), h("div.pair", field("System prompt", system), field("Longest answer, in tokens", longest)));
  const form = h("form.card", { onsubmit }, field("Question", question, prompting.user_template && "It was trained on questions of this form. Put your text in place of the braces."), image && image.element, more, h("div.row", button, stop));
  let asking = null;

  async function onsubmit(event) {
    event.preventDefault();
    if (asking) return;
    asking = new AbortController();
    [button.ariaDisabled, stop.hidden] = [true, false];
    const url = image && image.url();
    const content = url ? [{ type: "image_url", image_url: { url } }, { type: "text", text: question.value }] : question.value;
    const messages = [system.value && { role: "system", content: system.value }, { role: "user", content }].filter(Boolean);
    const body = { messages, temperature: 0, max_tokens: longest.valueAsNumber };
    await Promise.all(sides.map(({ answer }) => answer(body, AbortSignal.any([leaving, asking.signal]))));
    if (document.activeElement === stop) button.focus();
    [button.ariaDisabled, stop.hidden, asking] = [false, true, null];
  }

  return [form, h("div.pair", sides.map(({ element }) => element))];
}

function side(title, model, name) {
  const [text, ending] = [h("div.answer", { "aria-live": "polite" }), h("div.stack")];

  async function answer(body, signal) {
    [text, ending].forEach((part) => fill(part));
    text.classList.add("writing");
    text.hidden = false;
    try {
      const reason = await chat({ ...body, model }, (piece) => piece && text.append(piece), signal);
      if (reason === "length") fill(ending, h("small", "Cut off at the longest answer."));
      else if (!text.textContent) fill(ending, h("small", "The answer is empty."));
    } catch (error) {
      fill(ending, signal.aborted ? h("small", "Stopped.") : failure("No answer", advice(error.message.replace(/\bmax_tokens\b/g, "the longest answer"))));
    }
    text.classList.remove("writing");
    text.hidden = !text.textContent;
  }

  return { element: h("section.card", { "aria-label": title }, h("div", h("h2", title), h("small", name)), text, ending), answer };
}

function imageChoice() {
  const shown = h("div.row");
  const input = h("input", { type: "file", accept: "image/*", onchange: () => choose(input.files[0]) });
  let url = null;

  async function choose(file) {
    url = file && (await dataUrl(file));
    const remove = h("button.small", { type: "button", onclick: () => choose(null).then(() => input.focus()) }, "Remove");
    shown.replaceChildren(...(url ? [h("img.thumbnail", { src: url, alt: file.name }), remove] : []));
    if (!url) input.value = "";
  }

  return { element: [field("Image", input), shown], url: () => url };
}
