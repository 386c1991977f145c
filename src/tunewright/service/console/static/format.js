// Numbers and times as people read them. What is not known shows as a dash.

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const compactly = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const compact = orDash((value) => compactly.format(value));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const figure = orDash((value) => {
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
});

export const loss = orDash((value) => (Math.abs(value) >= 0.001 && value < 1000 ? value.toFixed(3) : figure(value)));

export const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(1)}%` : "–");

export const duration = orDash((seconds) => {
  const minutes = Math.round(seconds / 60);
  if (seconds < 59.5) return seconds < 1 ? "< 1 s" : `${Math.round(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${count(minutes / 1440)} days`;
});

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** The API's times are in UTC, and do not say so. */
export const unixTime = (text) => Date.parse(/Z$/.test(text) ? text : `${text}Z`) / 1000;

export const moment = orDash((seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" }),
);

/** A model without the folder that it lies in, or the default namespace. */
export function shortName(name = "") {
  const cached = name.match(/\/models--(.+?)--(.+?)\/snapshots\//);
  if (cached) return `${cached[1]}/${cached[2]}`;
  return name.startsWith("/") ? name.split("/").findLast(Boolean) : name.replace(/^default\//, "");
}
