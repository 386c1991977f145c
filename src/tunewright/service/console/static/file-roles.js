// Chosen files, and the role of each in a dataset. They keep their names and folders, since rows name images by
// relative paths. The roles are uploaded beside them, and a job reads exactly what they say.

export const ROLES = [["train", "Training"], ["validation", "Validation"], ["test", "Test, or not used"]];
const ROLES_FILE = ".roles.json";
const LITTER = /(^|\/)(\.|~\$|__MACOSX\/)/;
const ROWS = /\.((jsonl|ndjson|json|csv|tsv)(\.gz)?|xlsx|parquet|arrow)$/i;
const BESIDE_ROWS = /(^|\/)((dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow)$/i; // in a folder from save_to_disk
const MARKS = [
  ["test", /^(test|testing|tests|eval|evaluation|holdout|heldout)(set|data|split)?$/],
  ["validation", /^(val|valid|validation|dev)(set|data|split)?$/],
  ["train", /^(train|training)(set|data|split)?$/],
];

export const holdsRows = ({ path }) => ROWS.test(path) && !BESIDE_ROWS.test(path);

/** Adds to `chosen`, and replaces nothing. Returns what there is to say of files whose paths were taken. */
export function add(chosen, more) {
  const [taken, remarks] = [new Map(chosen.map(({ path, file }) => [path, file])), []];
  for (const { path, file } of more.filter((one) => !LITTER.test(one.path))) {
    const other = taken.get(path);
    if (other && (!holdsRows({ path }) || (other.size === file.size && other.lastModified === file.lastModified))) {
      remarks.push(`${path} was chosen already, and was not added again.`);
      continue;
    }
    let free = path;
    for (let number = 2; taken.has(free); number++) free = path.replace(ROWS, `-${number}$&`);
    if (other) remarks.push(`${path} was chosen already, so the new one is ${free}.`);
    taken.set(free, file);
    chosen.push({ path: free, file });
  }
  return remarks;
}

/** A lone folder is the dataset, and gives its name. A file of rows has the `role` that was `picked`, or a guess. */
export function arrange(chosen) {
  const folder = chosen[0]?.path.match(/^([^/]+)\//)?.[1];
  const inFolder = folder && chosen.every(({ path }) => path.startsWith(`${folder}/`));
  const files = chosen.map((source) => ({ path: inFolder ? source.path.slice(folder.length + 1) : source.path, file: source.file, source }));
  const rows = files.filter(holdsRows);
  const isNote = ({ path }) => /\.json$/i.test(path) && rows.some((other) => !/\.json$/i.test(other.path));
  const ofFolder = inFolder && /^[a-z]+$/i.test(folder) && marked(folder);
  for (const one of rows) one.role = one.source.picked ?? marked(one.path) ?? (isNote(one) ? "test" : ofFolder || "train");
  const name = inFolder ? folder : ((rows.find(({ role }) => role === "train") ?? rows[0])?.path.replace(ROWS, "") ?? "");
  return { files, name: name.replace(/[^\w.-]+/g, "-").replace(/[.-]{2,}/g, "-").slice(0, 90).replace(/^\W+|(\W|\.git)+$/g, "") };
}

/** Of several marks, the one that keeps the rows furthest from training counts. */
function marked(path) {
  const words = path.replace(/([a-z])([A-Z])/g, "$1 $2").toLowerCase().split(/[^a-z]+/);
  return MARKS.find(([, mark]) => words.some((word) => mark.test(word)))?.[0];
}

export function rolesFile(rows) {
  const roles = Object.fromEntries(rows.map(({ path, role }) => [path, role]));
  return { path: ROLES_FILE, file: new Blob([`${JSON.stringify(roles, null, 2)}\n`]) };
}
