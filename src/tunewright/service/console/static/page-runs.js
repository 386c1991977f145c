// Every job, and every run in the server's --runs folder, to search and sort. The address keeps what is chosen.
import { get } from "./api.js";
import { h } from "./dom.js";
import { count, figure, moment, shortName, unixTime } from "./format.js";
import { figuresOf, JOBS, jobKey, jobName, jobState } from "./jobs.js";
import { poll } from "./polling.js";
import { bar, empty, heading, link, measured, remember, state, stateName, table, waiting } from "./widgets.js";

const [AT_FIRST, MOST_JOBS, MOST_OVERLAID] = [50, 1000, 8];
const COLUMNS = {
  "": "least",
  Run: null,
  State: "tight",
  Steps: "tight optional",
  "Learning rate": "number optional",
  "Last loss": "number",
  "Best validation": "number optional",
  Started: "number optional",
};
const SORTS = { Run: "name", State: "label", Steps: "step", "Learning rate": "lr", "Last loss": "loss", "Best validation": "best_validation", Started: "began" };
const NEWEST = "-began";

export async function runsPage(page, query, signal) {
  const chosen = new Set(query.getAll("key"));
  let [wanted, sort, runs, total] = [Number(query.get("jobs")) || AT_FIRST, query.get("sort") ?? NEWEST, [], 0];
  const onclick = () => (location.hash = link("overlay", [...chosen].map((key) => ["key", key])));
  const overlay = h("button", { hidden: true, onclick, title: `Tick 2 to ${MOST_OVERLAID} runs` });
  const older = h("button", { hidden: true, onclick: () => remember({ jobs: (wanted = Math.min(MOST_JOBS, wanted * 3)) }) }, "Show older jobs");
  const search = h("input", { type: "search", value: query.get("search"), placeholder: "Search by name, model, dataset or state", "aria-label": "Search the runs", oninput: choose });
  const sorter = (title) => h("button.sorter", { onclick: () => choose((sort = sort === SORTS[title] ? `-${sort}` : SORTS[title])) }, title);
  const list = table(COLUMNS, (title) => (title ? sorter(title) : title));
  const [body, scope] = [h("div.stack", h("div.card", waiting("Loading runs"))), h("small", { role: "status" })];
  const start = h("a.button.primary", { href: link("datasets") }, "Add a dataset");
  const nothing = empty("No runs yet", "Add a dataset, look over its check, and start a job. Its curves appear here.", start);
  const found = h("div.stack", search, list.element, h("div.row", older, scope));
  page.append(heading("Runs", { actions: [overlay, h("a.button.primary", { href: link("new") }, "New job")] }), body);
  list.element.classList.add("card");

  /** A search or another order takes in the older jobs too. */
  const jobsToLoad = () => (search.value || sort !== NEWEST ? MOST_JOBS : wanted);

  function box({ key, name }) {
    const onchange = ({ target }) => choose(target.checked ? chosen.add(key) : chosen.delete(key));
    const element = h("input", { type: "checkbox", id: `choose-${key}`, "aria-label": `Overlay ${name}`, onchange });
    return Object.assign(element, { checked: chosen.has(key) });
  }

  function choose() {
    remember({ search: search.value, sort: sort !== NEWEST && sort, key: [...chosen] });
    show();
  }

  function show() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matching = runs.filter((run) => words.every((word) => [run.name, run.key, run.label, ...run.origin].join(" ").toLowerCase().includes(word)));
    list.show(matching.sort(order(sort)).map((run) => [box(run), ...cells(run)]));
    for (const cell of list.element.querySelectorAll("th")) cell.ariaSort = { [SORTS[cell.textContent]]: "ascending", [`-${SORTS[cell.textContent]}`]: "descending" }[sort] ?? null;
    overlay.textContent = chosen.size > 1 ? `Overlay ${chosen.size} runs` : "Overlay";
    overlay.disabled = chosen.size < 2 || chosen.size > MOST_OVERLAID;
    overlay.hidden = runs.length < 2;
    older.hidden = jobsToLoad() >= Math.min(MOST_JOBS, total);
    scope.textContent = [!matching.length && "No run matches.", older.hidden && total > MOST_JOBS && `Only the newest ${count(MOST_JOBS)} of ${count(total)} jobs are listed.`].filter(Boolean).join(" ");
  }

  await poll(signal, 2, async () => {
    const [jobs, folders] = await Promise.all([get(JOBS, { sort: "-created_at", page_size: jobsToLoad() }, signal), get("_console/runs", {}, signal)]);
    [runs, total] = [[...jobs.data.map(ofJob), ...folders.map(ofFolder)].map((run) => ({ ...run, label: stateName(run), loss: run[run.measure] })), jobs.pagination.total_results];
    for (const key of chosen) if (!key.startsWith("job/") && !runs.some((run) => run.key === key)) chosen.delete(key);
    show();
    const shown = runs.length ? found : nothing;
    if (body.firstChild !== shown) body.replaceChildren(shown);
  });
}

/** Runs that lack the figure come last in either direction. */
function order(sort) {
  const [key, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  return ({ [key]: a = null }, { [key]: b = null }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "string" ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  };
}

const ofJob = (job) => ({
  key: jobKey(job),
  name: jobName(job),
  origin: [job.config_snapshot.base_model, job.dataset].map(shortName),
  state: jobState(job),
  step: job.status_details.steps_completed,
  share: job.status_details.percentage_done / 100,
  verdict: job.verdict,
  lr: job.hyperparameters.learning_rate,
  ...figuresOf(job),
  began: unixTime(job.created_at),
});

const ofFolder = (run) => ({ ...run, lr: Number(run.lr) || null, origin: [shortName(run.model), shortName(run.data), "command line"], share: run.step / run.steps || 0 });

const cells = (run) => [
  [h("a", { href: link("run", { key: run.key }), id: `open-${run.key}` }, run.name), h("small", run.origin.filter(Boolean).join(" · "))],
  state(run),
  [count(run.step), run.state === "running" && bar(`Progress of ${run.name}`, run.share, 1, "busy")],
  figure(run.lr),
  measured(run, run.loss),
  measured(run, run.best_validation),
  h("span.muted", moment(run.began)),
];
