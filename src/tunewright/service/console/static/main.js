// Shows the page that the address names after its #. A page gets its element, its query, and a signal that it was left.
import { datasetPage } from "./page-dataset.js";
import { datasetsPage } from "./page-datasets.js";
import { modelsPage } from "./page-models.js";
import { newJobPage } from "./page-new-job.js";
import { overlayPage } from "./page-overlay.js";
import { runPage } from "./page-run.js";
import { runsPage } from "./page-runs.js";
import { h } from "./dom.js";
import { offline, pause } from "./polling.js";
import { empty, heading, link } from "./widgets.js";

const PAGES = new Map([
  ["runs", [runsPage, "runs"]],
  ["run", [runPage, "runs"]],
  ["overlay", [overlayPage, "runs"]],
  ["datasets", [datasetsPage, "datasets"]],
  ["dataset", [datasetPage, "datasets"]],
  ["models", [modelsPage, "models"]],
  ["new", [newJobPage, "new"]],
]);
const main = document.querySelector("main");
let leaving = null;

async function open() {
  const [name, query] = location.hash.slice(2).split("?");
  const [page, section] = PAGES.get(name || "runs") ?? [missingPage];
  const element = h("div.stack");
  for (const item of document.querySelectorAll(".top nav a")) item.ariaCurrent = item.hash === link(section) ? "page" : null;
  main.replaceChildren(element);
  offline.hidden = true;
  if (leaving) {
    leaving.abort();
    main.focus();
    scrollTo(0, 0);
  }
  const { signal } = (leaving = new AbortController());
  try {
    await page(element, new URLSearchParams(query), signal);
  } catch (error) {
    if (signal.aborted) return;
    const back = h("div.row", h("button", { onclick: open }, "Try again"), h("a.button", { href: "#/" }, "Go to the runs"));
    element.replaceChildren(heading("This page cannot be shown"), empty("What went wrong", error.message, back));
    if (error.passing) pause(2).then(() => signal.aborted || open());
    else if (error.status === undefined) throw error;
  }
}

function missingPage() {
  throw Object.assign(new Error("The console has no page at this address."), { status: 404 });
}

addEventListener("hashchange", open);
open();
