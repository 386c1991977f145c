"""Converting Axolotl's lists of data sets, and LLaMA-Factory's entries in `dataset_info.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.config.other_tools.conversion import Conversion
from tunewright.config.spec import JOINER

_FIELDS = {  # ours, and the keys of a data set's entry that name its column
    "messages": "field_messages columns.messages",
    "system": "type.field_system columns.system",
    "prompt": "type.field_instruction type.field_prompt columns.prompt",
    "input": "type.field_input columns.query",
    "completion": "type.field_output columns.response",
    "history": "columns.history",
    "chosen": "field_chosen type.field_chosen columns.chosen",
    "rejected": "field_rejected type.field_rejected columns.rejected",
    "tools": "field_tools columns.tools",
    "images": "columns.images",
    "videos": "columns.videos",
    "text": "field text_column",
}
_ALIASES = {"messages": "conversations", "prompt": "instruction", "completion": "output"}  # which need no mapping
_PLAIN_TYPES = r"completion|pretrain|input_output"
_CHAT_TYPES = r"(alpaca|chat_template|sharegpt|chatml|llama3|passthrough)([.:_].*)?"
_BY_COLUMNS = "A row's format is recognized by its columns."
_RENDERED = f"{_BY_COLUMNS} The model's chat template renders it, so check the prompt with `tunewright data show`."


@dataclass
class _Dataset:
    prefix: str  # of its keys, such as "datasets[0]."
    name: str | None  # as `data.path` would have it, if it can
    keys: list[str]  # those that make up its name
    columns: dict[str, tuple[str, Any]]  # the key and the column, by our field

    @property
    def mapping(self) -> dict[str, Any]:
        return {ours: name for ours, (_, name) in self.columns.items() if name not in (ours, _ALIASES.get(ours))}


def convert_axolotl_datasets(config: Conversion) -> None:
    training = "pretraining_dataset" if config["pretraining_dataset"] else "datasets"
    if isinstance(config[training], str):
        config.carry(training, {"data.path": config[training]})
    lists = {"data.path": training, "data.validation": "test_datasets"}
    _carry(config, {ours: [_from_axolotl(config, one) for one in config.expand(key)] for ours, key in lists.items()})


def _from_axolotl(config: Conversion, entry: str) -> _Dataset:
    config.expand(entry)
    for nested in ("type", "message_property_mappings", "roles"):
        config.expand(f"{entry}.{nested}")
    kind = str(config[f"{entry}.type"])
    if re.fullmatch(f"{_PLAIN_TYPES}|{_CHAT_TYPES}", kind):
        config.skip(f"{entry}.type", _BY_COLUMNS if re.fullmatch(_PLAIN_TYPES, kind) else _RENDERED)
    config.refuse(f"{entry}.type", "Map its columns with data.columns, or build turns with data.user_template.")
    for key, setting in (("type.system_prompt", "data.system"), ("chat_template_jinja", "data.template")):
        if config.settings.get(setting, value := config[f"{entry}.{key}"]) == value:
            config.carry(f"{entry}.{key}", {setting: value}, "It applies to every data set.")

    keys = [f"{entry}.{key}" for key in ("path", "data_files", "revision", "name", "split")]
    path, files, revision, subset, split = (config[key] for key in keys)
    if not files:
        return _dataset(config, entry, _name(config, path, revision, subset, split, keys[-1]), keys)
    files = files if isinstance(files, list) else [files]
    is_local = path in ("json", "csv", "parquet", "arrow", "text") or Path(str(path)).is_dir()
    if not is_local or re.search(r"[*?]|://", " ".join(map(str, files))):
        config.refuse(" ".join(keys), "Put these files in one folder on this machine, and name that as data.path.")
        return _dataset(config, entry, None, keys)
    return _dataset(config, entry, JOINER.join(map(str, files)), keys)


def convert_llama_factory_datasets(config: Conversion, beside: Path) -> None:
    """Its `dataset_dir` is looked for from the current directory, as LLaMA-Factory does, and then above the config."""
    given = str(config["dataset_dir"] or "data")
    folders = (home / given for home in (Path(), *beside.absolute().parents))
    folder = next((one for one in folders if (one / "dataset_info.json").is_file()), Path(given))
    try:
        entries = {} if given == "ONLINE" else dict(json.loads((folder / "dataset_info.json").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        problem = f"Cannot read {folder / 'dataset_info.json'}: {getattr(error, 'strerror', error)}."
        config.refuse("dataset eval_dataset dataset_dir", f"{problem} Correct dataset_dir, or give the data as --data.")
        return
    config.skip("dataset_dir", "The spec names each data set itself, with no dataset_info.json.")

    found: dict[str, list[_Dataset]] = {}
    lists = {"data.path": "dataset", "data.validation": "eval_dataset"}
    for setting, key in lists.items():
        names = config[key] if isinstance(config[key], list) else str(config[key] or "").split(",")
        found[setting] = []
        for name in filter(None, (str(name).strip() for name in names)):
            entry = f"{key}[{name.replace(' ', '_')}]"
            config.given[entry] = {"hf_hub_url": name} if given == "ONLINE" else entries.get(name, name)
            found[setting].append(_from_llama_factory(config, entry, folder))
    _carry(config, found)
    for setting, key in lists.items():
        if found[setting] and all(dataset.name for dataset in found[setting]) and setting in config.settings:
            config.carry(key, {setting: config.settings[setting]})
        config.refuse(key, f"Not all of it is carried over; see the keys that begin with {key}[.")


def _from_llama_factory(config: Conversion, entry: str, folder: Path) -> _Dataset:
    if not config.expand(entry):
        config.refuse(entry, f"{folder / 'dataset_info.json'} does not describe it.")
    for nested in ("columns", "tags"):
        config.expand(f"{entry}.{nested}")
    config.skip(f"{entry}.formatting {entry}.ranking", _BY_COLUMNS)
    keys = [f"{entry}.{key}" for key in ("hf_hub_url", "file_name", "subset", "folder", "split")]
    on_hub, file, subset, within, split = (config[key] for key in keys)
    if on_hub:
        config.skip(f"{entry}.ms_hub_url {entry}.om_hub_url", "The copy on the Hugging Face hub is used.")
    path = on_hub or (file and str(folder / str(file)))
    dataset = _dataset(config, entry, _name(config, path, None, subset or within, split, keys[-1]), keys)
    if config.settings.get("objective") == "pretrain" and "prompt" in dataset.columns:
        dataset.columns["text"] = dataset.columns.pop("prompt")
    return dataset


def _name(config: Conversion, path: Any, revision: Any, subset: Any, split: Any, split_key: str) -> str | None:
    """Return a data set's name in the form NAME@REVISION:SUBSET/SPLIT."""
    if not path or "://" in str(path):
        return None
    if split and not re.fullmatch(r"[\w.-]+", str(split)):
        config.refuse(split_key, "The whole split is used, and not a slice. Save the rows that you want as a file.")
        split = re.split(r"[^\w.-]", str(split))[0]
    if Path(str(path)).is_file() or re.search(r"(?i)\.(jsonl?|csv|tsv|parquet|arrow|txt|gz)$", str(path)):
        return str(path)  # a file has no splits
    usual = "test" if split_key.startswith("test_datasets") else "train"
    part = "/".join(map(str, filter(None, (subset, split or usual))))
    is_implied = part == "train" and not split_key.startswith(("test_datasets", "eval_dataset"))
    is_whole = not (subset or split) and Path(str(path)).is_dir()
    return str(path) + (f"@{revision}" if revision else "") + ("" if is_implied or is_whole else f":{part}")


def _dataset(config: Conversion, entry: str, name: str | None, keys: list[str]) -> _Dataset:
    named = ((ours, f"{entry}.{key}") for ours, theirs in _FIELDS.items() for key in theirs.split())
    return _Dataset(f"{entry}.", name, keys, {ours: (key, config[key]) for ours, key in named if config[key]})


def _carry(config: Conversion, found: dict[str, list[_Dataset]]) -> None:
    """Carry over the data sets that one mapping of columns can read, which is the first one's."""
    usable = [dataset for datasets in found.values() for dataset in datasets if dataset.name]
    for setting, datasets in found.items():
        for dataset in datasets:
            if dataset.name and dataset.mapping == usable[0].mapping:
                continue
            reason = "Its columns differ from the first data set's, and one data.columns reads them all. Rename them."
            for key in [key for key in config.given if key.startswith(dataset.prefix)]:
                config.refuse(key, reason if dataset.name else "Only files and Hugging Face hub data sets are read.")
            dataset.name = None
        kept = [dataset for dataset in datasets if dataset.name]
        for dataset in kept:
            config.carry(" ".join(dataset.keys), {setting: dataset.name})
            for ours, (key, column) in dataset.columns.items():
                if ours in dataset.mapping or len(usable) == 1:
                    config.carry(key, {f"data.columns.{ours}": column})
                config.skip(key, "A column with this name is recognized.")
        if kept:
            config.settings[setting] = JOINER.join(str(dataset.name) for dataset in kept)
