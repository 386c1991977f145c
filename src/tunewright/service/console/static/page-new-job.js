// The form for a job. Beside it are the plan, and the same job as commands and as code.
import { advice } from "./advice.js";
import { address, post } from "./api.js";
import * as choices from "./choices.js";
import { fill, h } from "./dom.js";
import { jobFields } from "./job-form.js";
import { JOBS, jobKey } from "./jobs.js";
import { obstacle, planOf } from "./plan.js";
import { pause, poll } from "./polling.js";
import { tabs } from "./tabs.js";
import { card, code, empty, failure, heading, inlineField, link, options, waiting } from "./widgets.js";

export async function newJobPage(page, query, signal) {
  page.append(heading("New job"));
  const [configs, datasets, targets] = await Promise.all([choices.configs, choices.datasets, choices.targets].map((list) => list(signal)));
  const add = h("a.button.primary", { href: link("datasets") }, "Add a dataset");
  if (!configs.length) return page.append(choices.noModels());
  if (!datasets.length) return page.append(empty("A job needs a dataset", "Add one, and its check shows what the model would learn.", add));

  const fields = jobFields({ configs, datasets, targets }, query);
  const [plan, command, sdk, refusal] = Array.from({ length: 4 }, () => h("div.stack"));
  const gpu = h("select");
  const gpuField = Object.assign(inlineField("GPU", gpu), { hidden: true });
  const start = h("button.primary", "Start the job");
  const planCard = card(null, h("div.row.spread", h("h2", "Plan"), gpuField), plan, refusal, h("div", start));
  const form = h("form.pair.top-aligned", { onsubmit, oninput: () => preview(0.25) }, card(null, fields.elements), planCard);
  const elsewhere = Object.assign(card("The same job", tabs({ Command: command, "Python SDK": sdk })), { hidden: true });
  form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
  page.append(form, elsewhere);
  fill(plan, waiting("Planning"));
  const planned = () => gpu.value || query.get("gpu");
  const values = () => ({ ...fields.values(), ...(planned() && { gpu: planned() }) });
  let previewing = null;

  async function preview(delay) {
    previewing?.abort();
    history.replaceState(null, "", link("new", values()));
    const current = AbortSignal.any([signal, (previewing = new AbortController()).signal]);
    plan.ariaBusy = true;
    start.disabled = false;
    await pause(delay);
    if (current.aborted) return;
    const [job, invalid] = [fields.request(), form.querySelector(":invalid")];
    if (invalid) return show({ problem: `${invalid.labels[0].textContent}: ${(!invalid.value && invalid.selectedOptions?.[0].text) || invalid.validationMessage}` });
    const ask = async () => show(await post("_console/preview", { job, url: address(""), gpu: planned() }, current));
    await poll(current, 0.5, ask).catch((error) => current.aborted || show({ problem: error.message, passing: true }));
  }

  function show(found) {
    fill(plan, planOf(found, values()));
    fill(refusal);
    plan.ariaBusy = false;
    start.disabled = Boolean(obstacle(found));
    if (found.gpus && !gpu.value) fill(gpu, options(found.gpus.map((name) => [name, name === found.own_gpu ? `${name} (this server's)` : name]), found.gpu));
    gpuField.hidden = !gpu.value;
    elsewhere.hidden = !found.command;
    fill(command, code(found.command));
    fill(sdk, code(found.sdk));
    return Boolean(found.waiting);
  }

  async function onsubmit(event) {
    event.preventDefault();
    previewing.abort();
    start.disabled = true;
    try {
      location.hash = link("run", { key: jobKey(await post(JOBS, fields.request())) });
    } catch (error) {
      fill(refusal, failure("The job was not started", advice(error.message, values())));
      start.disabled = plan.ariaBusy = false;
      start.focus();
    }
  }

  await preview(0);
}
