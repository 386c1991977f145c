"""`import_config`, and the conversion of keys whose meaning differs from ours. The rest are in `other_tools.yaml`."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.config.conversion import Conversion, ImportedConfig
from tunewright.config.matrix_names import ALL_LINEAR
from tunewright.config.spec import JOINER, GrpoSpec, read_settings
from tunewright.errors import SpecError

_SHARED_DEFAULTS = {"gradient_accumulation_steps": 1, "weight_decay": 0.0, "adam_beta2": 0.999, "seed": 42}
AXOLOTL_DEFAULTS = _SHARED_DEFAULTS | {
    "adapter": "",
    "sequence_len": 512,
    "micro_batch_size": 1,
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "warmup_ratio": 0.03,
}
LLAMA_FACTORY_DEFAULTS = _SHARED_DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "cutoff_len": 2048,
    "lora_rank": 8,
    "lora_target": "all",
    "freeze_multi_modal_projector": True,
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
}
_EPOCHS = "num_epochs num_train_epochs"
_EXPERTS = "Routed experts share one adapter in each layer; see lora.experts."
_OFF = "It is turned off."
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES |= {"cosine_with_min_lr": "cosine", "constant_with_warmup": "constant"}
_KERNEL_PLUGINS = r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels)\.\w+"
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
_NAMING_KEYS = ("path", "data_files", "revision", "name", "split")  # of a data set in Axolotl
_CHAT_TYPES = r"(alpaca|chat_template|sharegpt|chatml|llama3|passthrough)([.:_].*)?"
_BY_COLUMNS = "A row's format is recognized by its columns."
_RENDERED = f"{_BY_COLUMNS} The model's chat template renders it, so check the prompt with `tunewright data show`."


def import_config(path: str | Path, *, gpus: int = 1) -> ImportedConfig:
    """Convert an Axolotl or LLaMA-Factory config. `gpus` is how many it ran on, which multiplies its batch size."""
    file = Path(path).expanduser()
    given = read_settings(file, may_repeat_keys=True)  # Axolotl takes the last
    if gpus < 1:
        raise SpecError(f"--gpus is {gpus}. Give the number of GPUs that the config ran on, which is at least 1.")
    if "base_model" in given:
        config = Conversion("Axolotl", given, AXOLOTL_DEFAULTS)
        _convert_axolotl(config, gpus)
    elif "model_name_or_path" in given and given.keys() & {"stage", "finetuning_type", "template", "dataset"}:
        config = Conversion("LLaMA-Factory", given, LLAMA_FACTORY_DEFAULTS)
        _convert_llama_factory(config, gpus, file)
    else:
        raise SpecError(
            f"{path} is not a config of Axolotl, which has base_model, or of LLaMA-Factory, which has "
            "model_name_or_path and stage. Other configs, such as TRL's, are not converted. Give the file to "
            "`tunewright train` as --config, which names the setting to write in place of each key."
        )
    for convert in (_convert_length, _convert_schedule, _convert_intervals, _convert_precision):
        convert(config)
    return config.finish()


def _convert_axolotl(config: Conversion, gpus: int) -> None:
    _choose(config, "adapter", "method", {"": "full", "lora": "lora", "qlora": "lora"})
    if config["pretraining_dataset"]:
        config.settings["objective"] = "pretrain"
    _choose(config, "rl", "objective", {"dpo": "dpo", "grpo": "grpo"})
    if config["reward_model"] or config["process_reward_model"]:
        config.settings["objective"] = "reward_model"
        config.refuse("reward_model process_reward_model", "Reward models are not trained, so the spec cannot run.")
    _convert_axolotl_datasets(config)
    config.expand("special_tokens")
    for key in config.expand("plugins"):
        if re.fullmatch(_KERNEL_PLUGINS, str(config[key])):
            config.skip(key, "This plugin only brings faster kernels, and those are chosen automatically.")
    for key in ("base_model_config", "tokenizer_config"):
        if config[key] == config["base_model"]:
            config.skip(key, "It is the same as base_model.")
    long_rows: dict[str, dict[str, Any]] = {
        "drop": {"data.truncate": False},
        "truncate": {"data.truncate": True},
        "raise": {"data.max_skipped": 0},
    }
    if ours := long_rows.get(str(config["excess_length_strategy"])):
        config.carry("excess_length_strategy", ours)

    if config["lora_target_linear"]:
        config.carry("lora_target_linear lora_target_modules", {"lora.targets": ALL_LINEAR}, _EXPERTS)
    config.skip("lora_target_linear", _OFF)
    _convert_lora(config, "lora_target_modules", config.number("lora_r"), config.number("lora_alpha"))

    sharing = config.number("context_parallel_size") or config.number("sequence_parallel_degree") or 1
    replicas = max(1, int(gpus // (sharing * (config.number("tensor_parallel_size") or 1))))
    if config["batch_size"]:  # for each GPU, in spite of its name
        config.skip("micro_batch_size gradient_accumulation_steps", "batch_size gives the rows in a step.")
    batch_keys = "batch_size" if config["batch_size"] else "micro_batch_size gradient_accumulation_steps"
    if config["rl"] == "grpo":
        _convert_grpo(config, batch_keys, replicas)
    _convert_batch(config, batch_keys, replicas)


def _convert_grpo(config: Conversion, batch_keys: str, replicas: int) -> None:
    """Convert Axolotl's `trl` section. Its batch size counts answers, and it names a reward as MODULE.FUNCTION."""
    config.expand("trl")
    answers = math.prod(map(config.number, batch_keys.split())) * replicas
    group = config.number("trl.num_generations") or GrpoSpec().generations
    note = f"That counts prompts: {answers} answers over all GPUs (see --gpus), in groups of {group}."
    config.carry(batch_keys, {"train.batch_size": math.ceil(answers / group)}, note)
    config.carry("trl.beta rl_beta", {"grpo.beta": config["rl_beta" if config["trl.beta"] is None else "trl.beta"]})
    scale = config["trl.scale_rewards"]
    config.carry("trl.scale_rewards", {"grpo.scale_rewards": "group" if scale is True else scale or "none"})
    config.carry("trl.chat_template_kwargs", {"data.template_args": config["trl.chat_template_kwargs"]})

    given = config["trl.reward_funcs"] or []
    names = list(map(str, given if isinstance(given, list) else [given]))
    if names and all(re.fullmatch(r"\w+(\.\w+)+", name) for name in names):
        files = ["{0}.py:{2}".format(*name.replace(".", "/").rpartition("/")) for name in names]
        config.carry("trl.reward_funcs", {"grpo.reward": files}, "Each file is looked for from the current folder.")
    elif names:
        config.settings["grpo.reward"] = names  # so that the spec cannot train with another reward
        config.refuse("trl.reward_funcs", "Reward models are not run. Name a metric, or FILE.py:FUNCTION.")


def _convert_llama_factory(config: Conversion, gpus: int, file: Path) -> None:
    _choose(config, "finetuning_type", "method", {"full": "full", "lora": "lora"})
    _choose(config, "stage", "objective", {"sft": "sft", "pt": "pretrain", "dpo": "dpo"})
    if config["stage"] == "dpo" and config["pref_loss"] not in (None, "sigmoid"):
        config.settings["objective"] = str(config["pref_loss"])
        config.refuse("stage pref_loss", "Only DPO's sigmoid loss is supported. To use that, set objective=dpo.")
    _convert_llama_factory_datasets(config, file)
    note = "A long row loses only its end, and one that would lose its whole answer is skipped."
    config.carry("cutoff_len", {"data.max_length": config["cutoff_len"], "data.truncate": True}, note)
    if weight := config.number("pref_ftx"):
        config.carry("pref_ftx", {"dpo.sft_weight": weight, "dpo.average_sft": True})
    config.skip("pref_ftx", _OFF)
    if "," in str(config["adapter_name_or_path"]) or config["create_new_adapter"]:
        config.refuse("adapter_name_or_path", "Export the earlier adapters --to merged, and give that as the model.")
    if config["stage"] == "dpo":
        note = "DPO's reference includes this adapter, whereas LLaMA-Factory's is the base without it."
        config.carry("adapter_name_or_path", {"lora.init": config["adapter_name_or_path"]}, note)

    is_full = config["finetuning_type"] == "full"
    for key, part in (
        ("vision_tower", "tower"),
        ("multi_modal_projector", "projector"),
        ("language_model", "language"),
    ):
        if is_full or part == "tower":
            config.carry(f"freeze_{key}", {f"{'full' if is_full else 'lora'}.{part}": not config[f"freeze_{key}"]})
        elif bool(config[f"freeze_{key}"]) == (part == "projector"):
            config.skip(f"freeze_{key}", "Tunewright does the same without it.")
    config.carry("freeze_multi_modal_projector", {"lora.projector": True})

    if config["lora_target"] == "all":
        config.carry("lora_target", {"lora.targets": ALL_LINEAR}, _EXPERTS)
    rank = config.number("lora_rank")
    _convert_lora(config, "lora_target", rank, config.number("lora_alpha") or 2 * rank)
    _convert_batch(config, "per_device_train_batch_size gradient_accumulation_steps", gpus)


def _choose(config: Conversion, key: str, setting: str, ours: dict[str, str]) -> None:
    """Convert the method or the objective. One that we lack is kept, so that the spec cannot train something else."""
    if (value := config[key]) in (None, False):
        return
    if str(value) in ours:
        config.carry(key, {setting: ours[value]})
    else:
        config.settings[setting] = str(value)
        config.refuse(key, f"The spec keeps {setting}={value}, so it cannot run until you choose another {setting}.")


def _convert_lora(config: Conversion, targets_key: str, rank: float, alpha: float) -> None:
    targets = config[targets_key]
    if re.search(r"[\\()|^$+]|\.\*", str(targets)):
        config.refuse(targets_key, "lora.targets takes names, with * as a wildcard, and not a regular expression.")
    config.carry(targets_key, {"lora.targets": targets})
    if (config["peft_use_rslora"] or config["use_rslora"]) and rank > 0:
        note = "rsLoRA divides alpha by the root of the rank, so alpha is multiplied by that root for the same scale."
        config.carry("lora_alpha peft_use_rslora use_rslora", {"lora.alpha": alpha * math.sqrt(rank)}, note)
    elif alpha and config["lora_alpha"] is None:
        config.carry("lora_rank", {"lora.rank": rank, "lora.alpha": alpha}, "Its alpha is twice the rank by default.")
    config.skip("peft_use_rslora use_rslora", _OFF)


def _convert_batch(config: Conversion, keys: str, replicas: int) -> None:
    """Convert the batch size. The other tools count it for one GPU, and in packed sequences if they pack."""
    factors = [*map(config.number, keys.split()), replicas]
    note = f"That is {' x '.join(map(str, factors))}, where the last is the data-parallel GPUs (see --gpus)."
    config.carry(keys, {"train.batch_size": math.prod(factors)}, note)

    packing = "sample_packing packing neat_packing"
    if config.settings.get("objective") == "pretrain":
        config.skip(packing, "Pretraining always joins documents into samples of data.max_length tokens.")
    config.skip(" ".join(key for key in packing.split() if not config[key]), "Packing does not change the result here.")
    if config.number("max_steps") > 0 and config.settings.get("objective", "sft") == "sft":
        config.carry(packing, {"data.fill": True}, "train.batch_size then counts packed samples, as it did.")
    note = (
        "The batch size counted packed sequences, but train.batch_size counts rows. For steps of the same size, "
        "multiply it by the rows that fit in data.max_length; `tunewright data check` gives their lengths."
    )
    config.carry(packing, {"data.packing": True}, note)


def _convert_length(config: Conversion) -> None:
    if config.number("max_steps") > 0:
        config.skip(_EPOCHS, "max_steps overrides it.")
        return
    config.skip("max_steps", _OFF)
    if config.settings.get("objective") == "pretrain":
        config.refuse(_EPOCHS, "Pretraining streams its data, so it has no epochs. Set train.max_steps.")
    for key in _EPOCHS.split():
        if (epochs := config.number(key)) % 1:
            config.settings["train.epochs"] = math.ceil(epochs)
            config.refuse(
                key, f"Epochs are whole, so the spec has {math.ceil(epochs)}. train.max_steps ends it sooner."
            )


def _convert_schedule(config: Conversion) -> None:
    keys, schedule = "lr_scheduler lr_scheduler_type", str(config["lr_scheduler"] or config["lr_scheduler_type"])
    if schedule in _SCHEDULES:
        config.carry(keys, {"train.schedule": _SCHEDULES[schedule]})
    config.refuse(keys, "The spec has a cosine schedule. train.schedule may also be linear, constant or wsd.")
    config.expand("lr_scheduler_kwargs")
    config.carry("lr_scheduler_kwargs.min_lr", {"train.min_lr": config.number("lr_scheduler_kwargs.min_lr")})
    for key in ("cosine_min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate"):
        config.carry(key, {"train.min_lr": float(f"{config.number(key) * config.number('learning_rate'):.12g}")})

    steps = config.number("warmup_steps")
    if schedule == "constant":
        note = "transformers' constant schedule has no warm-up."
        config.carry("warmup_steps warmup_ratio", {"train.warmup_steps": 0}, note)
    elif steps or config["warmup_ratio"] is None or (config.tool == "Axolotl" and config["warmup_steps"] == 0):
        config.carry("warmup_steps", {"train.warmup" if 0 < steps < 1 else "train.warmup_steps": steps})
        config.skip("warmup_ratio", "warmup_steps overrides it.")
    config.skip("warmup_steps", _OFF)

    for key in ("optimizer", "optim"):
        if re.fullmatch(r"(paged_)?adamw(_(torch|hf|apex|bnb|\d+bit).*)?", name := str(config[key])):
            config.carry(
                key, {"train.optimizer": "adamw"}, "Its state is in float32." * bool(re.search("[48]bit", name))
            )
        config.refuse(key, "The spec uses AdamW.")


def _convert_intervals(config: Conversion) -> None:
    """Convert the intervals between validations and checkpoints. One below 1 is a share of the whole run."""
    steps, epochs = config.number("max_steps"), max(map(config.number, _EPOCHS.split()))
    strategies = "eval_strategy evaluation_strategy"
    strategy = next((str(config[key]) for key in strategies.split() if config[key] is not None), None)

    def by_epoch(interval: float) -> dict[str, Any]:
        return {"train.validate_epochs": round(interval, 9), "train.validate_every": 0}

    if not (config["val_set_size"] or config["val_size"] or "data.validation" in config.settings):
        config.skip(f"evals_per_epoch eval_steps {strategies}", "There is no validation data.")
    elif count := config.number("evals_per_epoch"):
        config.carry("evals_per_epoch", by_epoch(1 / count))
        config.skip(f"eval_steps {strategies}", "evals_per_epoch overrides it.")
    elif strategy and strategy != "steps":
        config.carry(strategies, by_epoch(1) if strategy == "epoch" else {"train.validate_every": 0})
        config.skip("eval_steps", "The strategy overrides it.")
    elif 0 < (share := config.number("eval_steps")) < 1 and steps <= 0:
        config.carry("eval_steps", by_epoch(share * epochs))
    if config["save_strategy"] in ("no", False):  # YAML reads a bare no as false
        config.carry("save_strategy save_steps", {"train.save_every": 0}, "The last and the best step are still saved.")
    for key, setting in (("eval_steps", "train.validate_every"), ("save_steps", "train.save_every")):
        interval = config.number(key)
        if not 0 < interval < 1 or steps > 0:
            config.carry(key, {setting: math.ceil(round(interval * steps, 6)) if 0 < interval < 1 else interval})
    config.skip(strategies, "Validation is by steps, every train.validate_every.")
    if config["save_strategy"] in ("steps", "best"):
        config.skip("save_strategy", "Checkpoints are saved every train.save_every steps, and at each best step.")
    reason = "Checkpoints are saved by steps, every train.save_every. This does not change the result."
    config.refuse("save_strategy save_steps saves_per_epoch", reason)


def _convert_precision(config: Conversion) -> None:
    bits = 4 if config["load_in_4bit"] else 8 if config["load_in_8bit"] else config.number("quantization_bit")
    if bits in (4, 8):
        ours = "nvfp4" if bits == 4 else "fp8"
        note = f"The experts or MLPs are quantized, to {ours.upper()} and not to a format of bitsandbytes."
        config.carry(f"load_in_{bits:.0f}bit quantization_bit", {"model.weights": ours}, note)
    config.refuse("quantization_bit", "model.weights has formats of 4 and 8 bits.")

    switches = {
        "float32": {"train.dtype": "float32"},
        "fp8": {"train.matmul": "fp8"},
        "use_cpu": {"train.device": "cpu"},
    }
    switches |= {key: {"model.init": "random"} for key in ("reinit_weights", "train_from_scratch")}
    for key, setting in switches.items():
        if config[key]:
            config.carry(key, setting)
    config.skip(" ".join(["load_in_4bit load_in_8bit", *switches]), _OFF)
    if config["bf16"] is False and not any(config[key] for key in ("fp16", "float16", "bfloat16", "pure_bf16")):
        config.carry("bf16", {"train.dtype": "float32"})
    config.skip(
        "bf16 bfloat16 fp16 float16", "Training computes in BF16 on GPUs that have it, and otherwise in float32."
    )


@dataclass
class _Dataset:
    prefix: str  # of its keys, such as "datasets[0]."
    name: str | None  # as `data.path` would have it, if it can
    keys: list[str]  # those that make up its name
    columns: dict[str, tuple[str, Any]]  # the key and the column, by our field

    @property
    def mapping(self) -> dict[str, Any]:
        return {ours: name for ours, (_, name) in self.columns.items() if name not in (ours, _ALIASES.get(ours))}


def _convert_axolotl_datasets(config: Conversion) -> None:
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
    dataset = _dataset(config, entry, None, [f"{entry}.{key}" for key in _NAMING_KEYS])
    if kind == "completion" and "text" not in dataset.columns:  # whatever other columns the rows have
        dataset.columns["text"] = f"{entry}.type", "text"
    elif kind in ("completion", "pretrain", "input_output"):
        config.skip(f"{entry}.type", _BY_COLUMNS)
    elif re.fullmatch(_CHAT_TYPES, kind):
        config.skip(f"{entry}.type", _RENDERED)
    else:
        config.refuse(f"{entry}.type", "Map its columns with data.columns, or build turns with data.user_template.")
    for key, setting in (("type.system_prompt", "data.system"), ("chat_template_jinja", "data.template")):
        if config.settings.get(setting, value := config[f"{entry}.{key}"]) == value:
            config.carry(f"{entry}.{key}", {setting: value}, "It applies to every data set.")

    dataset.name = _axolotl_name(config, dataset.keys)
    return dataset


def _axolotl_name(config: Conversion, keys: list[str]) -> str | None:
    """Return a data set's name. Its `data_files` may be one file, several, or those of each split."""
    path, files, revision, subset, split = (config[key] for key in keys)
    if not files:
        return _name(config, path, revision, subset, split, keys[-1])
    if isinstance(files, dict):
        files = files.get(split or "train")
    files = files if isinstance(files, list) else [files]
    is_local = path in ("json", "csv", "parquet", "arrow", "text") or Path(str(path)).is_dir()
    if is_local and all(isinstance(file, str) and not re.search(r"[*?]|://", file) for file in files):
        return JOINER.join(files)
    config.refuse(" ".join(keys), "Put these files in one folder on this machine, and name that as data.path.")
    return None


def _convert_llama_factory_datasets(config: Conversion, beside: Path) -> None:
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
                if all(one.columns.get(ours, ("", None))[1] == column for one in usable if one.name):
                    config.carry(key, {f"data.columns.{ours}": column})
                config.skip(key, "A column with this name is recognized.")
        if kept:
            config.settings[setting] = JOINER.join(str(dataset.name) for dataset in kept)
