// Calling the server. Addresses follow from this file's own, so any path prefix works.

const ROOT = new URL("../../", import.meta.url);
ROOT.username = ROOT.password = ""; // fetch refuses them, and the browser remembers them anyway

export function address(path, query = {}) {
  const url = new URL(path, ROOT);
  url.search = new URLSearchParams(query);
  return url.href;
}

export class Refusal extends Error {
  /** `status` is 0 if no answer came. */
  constructor(status, body = "") {
    super(status ? explanation(body) || `The server answered ${status}.` : "The server is not answering.");
    this.status = status;
  }

  get passing() {
    return [0, 408, 429, 500, 502, 503, 504].includes(this.status);
  }
}

function explanation(body) {
  try {
    const { detail, error } = JSON.parse(body);
    if (!Array.isArray(detail)) return detail ?? error.message ?? error;
    return detail.map(({ loc, msg }) => (loc.length > 2 ? `${loc.at(-1)}: ${msg}` : msg)).join("\n");
  } catch {
    return "";
  }
}

export async function request(url, options = {}) {
  const response = await fetch(url, options).catch((error) => {
    throw options.signal?.aborted ? error : new Refusal(0);
  });
  if (!response.ok) throw new Refusal(response.status, await response.text().catch(() => ""));
  return response;
}

export const posting = (body, signal) => ({
  method: "POST",
  headers: { "content-type": "application/json" },
  body: JSON.stringify(body),
  signal,
});

/** A reply that is cut part-way counts as none. */
async function json(url, options) {
  return (await request(url, options)).json().catch((error) => {
    throw options.signal?.aborted ? error : new Refusal(0);
  });
}

export const get = (path, query, signal) => json(address(path, query), { signal });
export const post = (path, body, signal) => json(address(path), posting(body, signal));
export const patch = (path, body) => json(address(path), { ...posting(body), method: "PATCH" });
export const remove = (path, body) => json(address(path), { ...posting(body), method: "DELETE" });

/** Every page of one of the API's lists. */
export async function everything(path, query, signal) {
  const found = [];
  for (let page = 1; ; page++) {
    const { data, pagination } = await get(path, { ...query, page, page_size: 1000 }, signal);
    found.push(...data);
    if (page >= pagination.total_pages) return found;
  }
}
