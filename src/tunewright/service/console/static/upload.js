// Making, replacing and deleting datasets. Files go to the Data Store as one commit, and then the name to the Entity Store.
import { Refusal, address, get, patch, post, remove } from "./api.js";
import { datasets, fullName } from "./choices.js";
import { dataUrl } from "./files.js";
import { shortName } from "./format.js";
import { confirmed } from "./widgets.js";

const PIECE = 3 * 2 ** 20; // a multiple of 3, so that pieces of base64 can be joined

export const datasetPath = (id) => `v1/datasets/${id.split("/").map(encodeURIComponent).join("/")}`;
const filesUrl = (id) => `hf://datasets/${id}`;
const repository = (id) => ({ organization: id.split("/")[0], name: id.split("/")[1], type: "dataset" });
const sharer = (all, id) => all.find((one) => fullName(one) !== id && one.files_url.match(/^hf:\/\/datasets\/([^/]+\/[^/@]+)/)?.[1] === id);

/** Files are replaced only if the user `isReplacing` or agrees to it. Returns whether they were uploaded. */
export async function uploadDataset(id, files, { isReplacing, onprogress, signal }) {
  const all = await datasets(signal);
  const [existing, other] = [all.find((one) => fullName(one) === id), sharer(all, id)];
  if (other) throw new Error(`The dataset ${shortName(fullName(other))} reads the files of this name. Choose another name.`);
  const old = await claim(id, signal);
  const question = `Replace the files of ${shortName(id)}?`;
  const consequence = existing ? "A dataset has this name. Jobs that used it keep their own copy." : "No dataset has this name, but files were uploaded under it.";
  if (!isReplacing && (existing || old.length) && !(await confirmed(question, consequence, "Replace the files", "Choose another name"))) return false;
  const paths = new Set(files.map(({ path }) => path));
  await send(address(`v1/hf/api/datasets/${id}/commit/main`), await commit(files, old.filter((path) => !paths.has(path)), signal), onprogress, signal);
  const { organization: namespace, name } = repository(id);
  await (existing ? patch(datasetPath(id), { files_url: filesUrl(id) }) : post("v1/datasets", { name, namespace, files_url: filesUrl(id) }));
  return true;
}

/** Its files go too, unless they are elsewhere or another dataset reads them. */
export async function deleteDataset(record) {
  const id = fullName(record);
  if (record.files_url === filesUrl(id) && !sharer(await datasets(), id)) {
    await remove("v1/hf/api/repos/delete", repository(id)).catch((error) => {
      if (![404, 421].includes(error.status)) throw error; // they have gone, or an external store has them
    });
  }
  await remove(datasetPath(id));
}

/** Makes the repository if need be, and returns the paths of its files. */
async function claim(id, signal) {
  const found = await get("v1/hf/api/datasets", { author: id.split("/")[0], search: id }, signal);
  if (!found.some((one) => one.id === id)) await post("v1/hf/api/repos/create", repository(id), signal);
  return (await get(`v1/hf/api/datasets/${id}`, {}, signal)).siblings.map(({ rfilename }) => rfilename);
}

/** Lines of JSON, as blobs, which the browser may keep on disk. */
async function commit(files, deleted, signal) {
  const header = { key: "header", value: { summary: "Upload from the console" } };
  const parts = [header, ...deleted.map((path) => ({ key: "deletedFile", value: { path } }))].map((line) => `${JSON.stringify(line)}\n`);
  for (const { path, file } of files) {
    parts.push(`{"key":"file","value":{"path":${JSON.stringify(path)},"encoding":"base64","content":"`);
    for (let start = 0; start < file.size; start += PIECE) {
      signal.throwIfAborted();
      const url = await dataUrl(file.slice(start, start + PIECE));
      parts.push(new Blob([url.slice(url.indexOf(",") + 1)]));
    }
    parts.push('"}}\n');
  }
  return new Blob(parts, { type: "application/x-ndjson" });
}

/** fetch does not tell how far an upload has come. */
function send(url, body, onprogress, signal) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.upload.onprogress = ({ loaded, total }) => onprogress(loaded / total);
    call.onloadend = () => (call.status === 200 ? resolve() : reject(new Refusal(call.status, call.responseText)));
    signal.addEventListener("abort", () => call.abort());
    call.open("POST", url);
    call.send(body);
  });
}
