// A job's history, and what each of its commands has printed.
import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { unixTime } from "./format.js";
import { jobPath } from "./jobs.js";
import { card, failure, table } from "./widgets.js";

export function logsPanel(signal) {
  const [refusal, outputs, history, blocks] = [h("div.stack"), h("div.stack"), table({ Time: "least", Event: null }), new Map()];
  const element = h("div.stack", refusal, outputs, card("History", history.element));
  let latest = null;

  /** The output is fetched only while it can be seen. */
  async function refresh() {
    if (!latest || !element.offsetParent) return;
    const { entries } = await get(`${jobPath(latest.key)}/container-logs`, {}, signal);
    fill(refusal);
    for (const [name, text] of Object.values(entries).flatMap(({ logs }) => Object.entries(logs))) {
      if (!text) continue;
      if (!blocks.has(name)) {
        blocks.set(name, h("pre.text", { tabindex: 0 }));
        outputs.append(card(`Output of ${name}`, blocks.get(name)));
      }
      follow(blocks.get(name), text);
    }
  }

  const trouble = (error) => signal.aborted || fill(refusal, failure("The logs cannot be read", error.message));
  new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && refresh().catch(trouble)).observe(element);

  function show(run) {
    latest = run;
    history.show(run.job.status_details.status_logs.toReversed().map(cells));
    return refresh().catch(trouble);
  }

  return { element, show };
}

/** It scrolls along, unless the reader has scrolled up. */
function follow(block, text) {
  const atEnd = block.scrollTop + block.clientHeight >= block.scrollHeight - 8;
  fill(block, text);
  if (atEnd) block.scrollTop = block.scrollHeight;
}

const cells = ({ updated_at, message, detail }) => [
  h("span.muted", new Date(unixTime(updated_at) * 1000).toLocaleTimeString()),
  [message, detail && h("small", detail)],
];
