// Choosing or dropping files, and naming the dataset that they become.
import { ROLES, add, arrange, holdsRows, rolesFile } from "./file-roles.js";
import { h } from "./dom.js";
import { dropped, picked } from "./files.js";
import { bytes, plural } from "./format.js";
import { uploadDataset } from "./upload.js";
import { bar, failure, field, link, notice, options } from "./widgets.js";

const MOST_UNFOLDED = 20;
const NAME = String.raw`(?!.*(--|\.\.|\.git$))\w([\w.\-]*\w)?`; // what the hub's client accepts

/** The files become a new dataset, or those of the one that is `replaced`. */
export function uploadForm(signal, replaced) {
  const [remarks, staged] = [h("div.stack"), h("div.stack")];
  const draft = { chosen: [], name: null, uploading: false };
  const clear = () => {
    Object.assign(draft, { chosen: [], name: null });
    for (const part of [remarks, staged]) part.replaceChildren();
  };
  const stage = (more) => {
    const said = draft.uploading ? ["An upload is under way, so these files were not added."] : add(draft.chosen, more);
    remarks.replaceChildren(...(said.length ? [notice("warning", "Nothing was replaced", said.join("\n"))] : []));
    if (draft.uploading) return;
    staged.replaceChildren(review(draft, clear, signal, replaced));
    staged.querySelector("input")?.select();
  };
  const zone = h(
    "div.card.drop",
    h("h2", "Drop a dataset here"),
    h("p.muted", "JSONL, JSON, CSV, Excel, Parquet or Arrow files of chats, prompts and completions, or preference pairs. If rows name images, drop their folder. Each drop adds to the last."),
    h("div.row", chooser("Choose files", { multiple: true }, stage), chooser("Choose a folder", { webkitdirectory: true }, stage)),
  );

  // The whole window takes a drop, so that one that misses does not open the file in place of this page.
  for (const kind of ["dragover", "dragleave", "drop"]) {
    const listener = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.toggle("over", kind === "dragover");
      if (kind !== "drop") return;
      dropped(event.dataTransfer).then(stage, (error) => remarks.replaceChildren(failure("The files cannot be read", error.message)));
    };
    addEventListener(kind, listener, { signal });
  }
  return [zone, remarks, staged];
}

function chooser(label, attributes, stage) {
  const onchange = () => {
    if (input.files.length) stage(picked(input));
    input.value = "";
  };
  const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
  return [h("button", { onclick: () => input.click() }, label), input];
}

function review(draft, clear, signal, replaced) {
  const { files, name: suggested } = arrange(draft.chosen);
  const [rows, others] = [files.filter(holdsRows), files.filter((one) => !holdsRows(one))];
  const [button, again] = [h("button.primary", "Upload and check"), h("button", { type: "button", onclick: clear }, "Start again")];
  if (!rows.length) {
    const nothing = failure("No rows to upload", "A job reads JSONL, JSON, CSV, TSV, Excel (.xlsx), Parquet or Arrow files. None was chosen.");
    return h("div.stack", nothing, othersOf(others), h("div", again));
  }
  const oninput = ({ target }) => (draft.name = target.value);
  const name = h("input", { value: draft.name ?? suggested, required: true, maxlength: 90, pattern: NAME, spellcheck: "false", oninput });
  const status = h("div.stack");
  const size = bytes(files.reduce((sum, { file }) => sum + file.size, 0));

  async function onsubmit(event) {
    event.preventDefault();
    const progress = bar("Upload", 0, 1);
    const setBusy = (busy) => {
      draft.uploading = busy;
      for (const control of form.elements) control.disabled = busy;
    };
    status.replaceChildren(progress, h("small", { role: "status" }, "Uploading. Leaving this page stops it."));
    setBusy(true);
    try {
      if (!rows.some(({ role }) => role === "train")) throw new Error("No file is for training. Add one, or change a file's role.");
      const [id, onprogress] = [replaced ?? `default/${name.value}`, (share) => (progress.value = share)];
      const isDone = await uploadDataset(id, [...files, rolesFile(rows)], { isReplacing: Boolean(replaced), onprogress, signal });
      if (isDone && !signal.aborted) location.hash = link("dataset", { name: id });
      status.replaceChildren();
    } catch (error) {
      status.replaceChildren(failure("The files were not uploaded", error.message));
    }
    setBusy(false);
    name.focus();
  }

  const fields = [!replaced && field("Dataset name", name, "Letters, digits, underscores, and single dots or dashes. It cannot end in .git."), rows.map(roleField)];
  const title = h("h2", `${plural(files.length, "file")}, ${size}`);
  const form = h("form.card", { onsubmit }, title, h("div.pair", fields), othersOf(others), status, h("div.row", button, again));
  return form;
}

function roleField(one) {
  const onchange = ({ target }) => (one.role = one.source.picked = target.value);
  return field(one.path, h("select", { onchange }, options(ROLES, one.role)));
}

function othersOf(files) {
  const summary = h("summary", `Not read as rows: ${plural(files.length, "file")}. Rows may name those that are images. Save any other table as .xlsx or CSV, and unpack archives.`);
  const paths = h("pre.text", { tabindex: 0 }, files.map(({ path }) => path).join("\n"));
  return files.length > 0 && h("details", { open: files.length <= MOST_UNFOLDED }, summary, paths);
}
