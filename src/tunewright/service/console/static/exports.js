// The forms in which a job's model can be had: those that it published, and those that are made when asked for.
import { advice } from "./advice.js";
import { address } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes } from "./format.js";
import { resultsPath } from "./jobs.js";
import { failure, notes, state, table } from "./widgets.js";

const FORMATS = {
  peft: ["Adapter for PEFT", "Loads on the base model, with transformers."],
  vllm: ["Adapter for vLLM", "Is served beside the base model."],
  merged: ["Merged model", "The whole model, for any server."],
  gguf: ["GGUF", "For llama.cpp, with a Modelfile for Ollama."],
  "gguf-q8_0": ["GGUF, Q8_0", "The same, quantized to 8 bits."],
  "gguf-q4_k_m": ["GGUF, Q4_K_M", "The same, quantized to about 4 bits."],
};
const ABOUT_THE_COMMAND = /so the command is for|--tool-call-parser/; // that serves an export, which is not shown here

export const downloading = (job, name) => ({ href: address(`${resultsPath(job)}/${name}`), download: "" });

/** `tasks` starts and discards them. */
export function exportPanel(tasks) {
  const [list, remark] = [table({ Format: null, State: "tight", "": "least" }), h("small")];
  list.element.classList.add("card");

  function cells(job, form, name, made, obstacle) {
    const [title, use] = FORMATS[name];
    const isReady = ["published", "done"].includes(made?.state);
    const button = (label, onclick) => h("button.small", { id: `${label}-${name}`, "aria-label": `${label}: ${title}`, onclick }, label);
    const actions = [
      isReady && h("a.button.small.primary", { ...downloading(job, name), "aria-label": `Download: ${title}` }, "Download"),
      !obstacle && (!made || made.state === "failed") && button("Export", () => tasks.start(name)),
      made?.state === "done" && button("Delete", () => tasks.discard(name)),
      ["waiting", "running"].includes(made?.state) && button("Stop", () => tasks.discard(name)),
    ];
    const remarks = made?.notes?.filter((note) => !ABOUT_THE_COMMAND.test(note)).map((note) => advice(note, form));
    const about = [h("strong", title), h("small", use), notes(remarks), made?.error && failure("The export failed", advice(made.error, form))];
    return [about, made && [state(made), made.bytes > 0 && h("small", bytes(made.bytes))], h("div.row.actions", actions)];
  }

  function show({ job, form, results: { exports, obstacle } }) {
    list.show(Object.entries(exports).map(([name, made]) => cells(job, form, name, made, obstacle)));
    fill(remark, obstacle ? `Nothing more can be exported. ${obstacle}` : "An export made here is kept as long as the job's files are.");
  }

  return { element: [list.element, remark], show };
}
