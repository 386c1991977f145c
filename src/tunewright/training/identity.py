"""Checking that a run's settings, model and data are still the ones that it began with."""

import math
from pathlib import Path
from typing import Any

import torch

from tunewright.config.hub import read_json
from tunewright.config.matrix_names import as_megatron_means
from tunewright.config.spec import UNSET_LAYOUT, ParallelSpec, Spec, settings
from tunewright.data.dataset import may_be_chosen
from tunewright.data.encoder import Encoder
from tunewright.data.loader import total_steps
from tunewright.errors import Conflict
from tunewright.models.base import Model
from tunewright.runs.folder import (
    FROM_SHARED,
    LENGTH,
    RESTARTS,
    SETTINGS,
    Run,
    digest_of,
    lacks_expert_adapters,
    read_inputs,
    stored_spec,
)
from tunewright.training.samples import is_from_first_release
from tunewright.weights.io import Checkpoint, WeightSource

# These change no result beyond rounding, and which values dropout takes.
# Where the model and data are is free too, since their content is compared.
_FREE = {"model.path", "model.revision", "data.path", "data.blend", "data.packing", "data.max_skipped"}
_FREE |= {f"train.{key}" for key in ("save_every", "validate_every", "keep_checkpoints", "patience")}
_FREE |= {f"train.{key}" for key in ("validate_epochs", "patience_epochs", "min_gain")}
_FREE |= {f"train.{key}" for key in ("device", "memory_gib", "pack_tokens", "recompute", "offload", "trace")}
_FREE |= {"train.cuda_graphs", "recipe.name", "recipe.differences"}
_FREE |= {f"parallel.{key}" for key in ParallelSpec.model_fields}
_FREE |= {"distill.teacher", "distill.revision"}
_RESOLVED = {"model.weights": "auto", "lora.experts": "auto", "train.dtype": "auto", "train.mtp_weight": None}
_RESOLVED |= {"data.video_frames": None}
_FOR_A_LAYOUT = {"train.recompute": "auto", "train.pack_tokens": None}
_NAMES = {
    "config": "the model's config.json",
    "processor": "the settings of the model's image processor",
    "video_processor": "the settings of the model's video processor",
    "weights": "the model's weights",
    "weight_ends": "the model's weights",
    "vocabulary": "the model's tokenizer (its vocabulary or its special tokens)",
    "tokenizer": "the model's tokenizer (its rules for splitting text)",
    "merges": "the model's tokenizer (its merges)",
    "teacher": "the teacher",
    "data": "the training data (its rows, their images or videos, or how the tokenizer and template encode them)",
    "validation": "the validation data",
}
_FINGERPRINTED_LATER = {"weight_ends", "video_processor", "vocabulary", "tokenizer", "merges"}  # older runs lack them
_TOKENIZER_RULES = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_SAMPLED_MATRICES, _SAMPLED_VALUES, _LARGEST_SAMPLED = 8, 64, 2**25
_QUANTIZATION_ERROR = 0.2  # of a matrix's norm; NVFP4's is about 0.1, and another model's 1.4
_CORRECTED = (
    ". The run began with an earlier release, and this one corrects faults in how rows are read, held out and "
    "tokenized, which CHANGELOG.md lists. If the files are unchanged, a corrected fault changes this run's tokens, so "
    "it cannot continue. It can still be exported and evaluated"
)


def resumed_spec(spec: Spec, run: Run) -> Spec:
    """Return `spec` with what the run resolved for itself. Only a finished run's length may differ from its own."""
    changes, remedy = changed_settings(spec, run), "Start a new run instead."
    if changes and changes.keys() <= {*LENGTH}:
        if run.last_step and run.last_step in [event["step"] for event in run.events("end")]:
            return _resolved(spec, run)
        remedy = "Resume it with its own settings. Once it has finished, it can be trained for longer."
    if changes:
        told = "; ".join(f"{key} was {before} and is now {now}" for key, (before, now) in changes.items())
        raise Conflict(f"Cannot resume {run.path} with changed settings: {told}.", remedy)
    return _resolved(spec, run)


def restarts_of(spec: Spec, run: Run, rows: int) -> list[int]:
    """Return the steps at which the run had finished and was trained for longer, counting this time if it is one."""
    restarts, done, train = read_inputs(run).get(RESTARTS, []), run.last_step, spec.train
    if not changed_settings(spec, run).keys() & LENGTH:
        return restarts
    if (steps := total_steps(rows, train)) <= done:
        remedy = "To train it for longer, give train.epochs or train.max_steps as a new, higher total."
        if train.epochs and train.max_steps:
            remedy += " The lower of the two applies, so raise both or set one to null."
        raise Conflict(f"{run.path} has taken {done:,} steps, and these settings make only {steps:,}.", remedy)
    if spec.objective == "dpo" and total_steps(rows, run.spec.train) * train.batch_size < rows:
        raise Conflict(
            f"{run.path} cannot be trained for longer, since DPO's reference scored only its part of an epoch.",
            "Start a new run instead.",
        )
    return [*(step for step in restarts if step < done), done]


def changed_settings(spec: Spec, run: Run) -> dict[str, tuple[object, object]]:
    """Return the old and new value of each changed setting that would change the run's result."""
    original = stored_spec(run)
    stored, given = settings(original), settings(_resolved(spec, run))
    both_files = isinstance(given["data.validation"], str) and isinstance(stored["data.validation"], str)
    free = _FREE | ({"data.validation"} if both_files else set())
    if is_from_first_release(run):  # it read some rows that now need a mapping
        free.add("data.columns")
    changes = {key: (stored[key], value) for key, value in given.items() if value != stored[key] and key not in free}
    then, arguments = stored["data.template_args"], given["data.template_args"]
    if then == {name: value for name, value in arguments.items() if name in then or not may_be_chosen(name)}:
        changes.pop("data.template_args", None)  # if a new one changes any token, the data's fingerprint shows it
    if as_megatron_means(spec.lora.targets) == as_megatron_means(original.lora.targets):
        changes.pop("lora.targets", None)  # the checkpoint's adapters show which is meant
    if changes.get("lora.experts") == ("shared", "none") and lacks_expert_adapters(run):
        del changes["lora.experts"]  # that is what it has trained all along
    if len({tuple(Path(name).name for name in one.grpo.reward) for one in (spec, original)}) == 1:
        changes.pop("grpo.reward", None)  # a reward's file may move, and its code may be mended
    before, now = (list(one.train.matmul_exceptions) for one in (original, spec))
    if before != now and set(before) == set(now):  # the first match wins
        changes.setdefault("train.matmul_exceptions", (f"in the order {before}", f"in the order {now}"))
    return changes


def with_own_template(spec: Spec, run: Run) -> Spec:
    """Return the spec with the chat template that the run was trained with, whatever its base has now."""
    template = read_inputs(run).get("template")
    return spec.updated({"data.template": template}) if template and not spec.data.template else spec


def inputs_of(spec: Spec, model: Model, encoder: Encoder | None) -> dict[str, Any]:
    """Return what a run stores in inputs.json beside its fingerprints."""
    template = encoder.given_template if encoder and not spec.data.template else None
    sample = _sample(model.source) if spec.model.init == "checkpoint" else {}
    fixed = {key: value for key, value in settings(spec, "json").items() if key not in {*_FREE, "data.validation"}}
    return {SETTINGS: fixed, "template": template, "weight_sample": sample, "shapes": _layer_shapes(model.source)}


def _resolved(spec: Spec, run: Run) -> Spec:
    original = stored_spec(run)
    if spec.lora.experts == "shared" and read_inputs(run).get(FROM_SHARED):  # the command that it began with
        spec = spec.updated("lora.experts=none")
    stored, given = settings(original), settings(spec)
    spec = spec.updated({key: stored[key] for key, unset in _RESOLVED.items() if given[key] == unset})
    chosen = {name: value for name, value in original.data.template_args.items() if may_be_chosen(name)}
    spec = spec.updated({"data.template_args": chosen | spec.data.template_args})
    for source, revision in (("model.path", "model.revision"), ("distill.teacher", "distill.revision")):
        if given[source] == stored[source] and given[revision] is None:
            spec = spec.updated({revision: stored[revision]})
    has_new_layout = any(given[key] not in ("auto", None, stored[key]) for key in ("parallel.processes", *UNSET_LAYOUT))
    newly_offloads_experts = given["train.offload"] == "experts" and stored["train.offload"] != "experts"
    if has_new_layout or newly_offloads_experts:  # either needs its own choice of recomputation
        spec = spec.updated({key: unset for key, unset in _FOR_A_LAYOUT.items() if given[key] == stored[key]})
    return spec


def model_fingerprints(folder: Path, model: Model) -> dict[str, str]:
    return config_fingerprints(folder) | {"weights": model.source.fingerprint()}


def base_fingerprints(folder: Path, source: WeightSource | None) -> dict[str, str]:
    """Hash a base model's config and, given a `source`, its weights. Of large ones, a little of each tensor is read."""
    weights = {"weights": source.fingerprint()} if source else {}
    ends = {"weight_ends": source.fingerprint_of_ends()} if isinstance(source, Checkpoint) else {}
    file = folder / "video_preprocessor_config.json"
    video = {"video_processor": digest_of(read_json(file))} if file.exists() else {}
    return config_fingerprints(folder) | video | weights | ends


def config_fingerprints(folder: Path) -> dict[str, str]:
    def digest(*names: str) -> str:
        return digest_of([read_json(folder / name) for name in names if (folder / name).exists()])

    return {"config": digest("config.json"), "processor": digest("preprocessor_config.json", "processor_config.json")}


def tokenizer_fingerprints(folder: Path, encoder: Encoder | None) -> dict[str, str]:
    """Hash the tokenizer. Its rules come from the file, since transformers may change how it holds them."""
    if not encoder:
        return {}
    tokenizer = encoder.tokenizer
    file, merges_file = folder / "tokenizer.json", folder / "merges.txt"
    rules = [*map(read_json(file).get, _TOKENIZER_RULES)] if file.exists() else None
    merges = merges_file.read_text("utf-8").split() if not rules and merges_file.exists() else []
    special = [
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        tokenizer("a")["input_ids"],
        tokenizer.split_special_tokens,
    ]
    for _, token in sorted(tokenizer.added_tokens_decoder.items()):
        special.append([token.lstrip, token.rstrip, token.single_word])
    # Libraries write a merge as "a b" or as ["a", "b"], so this hash also holds for a file that another one wrote.
    pairs = (rules[_TOKENIZER_RULES.index("model")] or {}).get("merges") if rules else None
    return {
        "vocabulary": digest_of([tokenizer.get_vocab(), special]),
        "tokenizer": digest_of([rules, merges]),
    } | ({"merges": digest_of([pair if isinstance(pair, str) else " ".join(pair) for pair in pairs])} if pairs else {})


def check_unchanged(run: Run, fingerprints: dict[str, str]) -> None:
    stored = read_inputs(run)
    for key, now in sorted(fingerprints.items(), key=lambda item: item[0] in ("data", "validation")):
        if stored.get(key) != now and (key in stored or key not in _FINGERPRINTED_LATER):
            detail = f" (then: {stored.get(key)}; now: {now})" if now.startswith("random") else ""
            if key in ("data", "validation") and is_from_first_release(run):
                detail = _CORRECTED
            raise Conflict(f"Since {run.path} began, {_NAMES[key]} changed{detail}.", "Restore it, or start a new run.")


def unlike_base(run: Run, source: WeightSource) -> str | None:
    """Return the name of a matrix that shows this to be a different model from the run's base, if one does.

    A quantized or tuned copy has other bytes than the base, but its weights are close to the base's.
    """
    shapes = source.dequantized_tensors()
    for name, values in read_inputs(run).get("weight_sample", {}).items():
        then = torch.tensor(values)
        now = source.first_values(name, len(then)) if name in shapes else None
        if now is None or now.shape != then.shape or (now - then).norm() > _QUANTIZATION_ERROR * then.norm():
            return name
    return None


def has_base_shapes(run: Run, source: WeightSource) -> bool:
    """Return whether a model's layers have the matrices of the run's base, if the run recorded those."""
    shapes = _layer_shapes(source)
    # A base's stacked experts are not in its hash, and its release may store each expert by itself.
    return read_inputs(run).get("shapes", shapes) in (shapes, _layer_shapes(source, ("mtp.", ".experts.")))


def _layer_shapes(source: WeightSource, left_out: tuple[str, ...] = ("mtp.",)) -> str:
    """Hash the names and shapes of the layers' matrices, whatever their format. A release may leave out MTP."""
    tensors = source.dequantized_tensors().items()
    matrices = {name: info.shape for name, info in tensors if len(info.shape) > 1 and name.endswith(".weight")}
    kept = [name for name in matrices if "layers." in name and not any(part in name for part in left_out)]
    return digest_of({name: matrices[name] for name in kept})


def _sample(source: WeightSource) -> dict[str, list[float]]:
    """Return the first values of a few matrices from all through the model. A release may leave out the MTP block."""
    names = [
        name
        for name, info in sorted(source.dequantized_tensors().items())
        if len(info.shape) == 2 and math.prod(info.shape) <= _LARGEST_SAMPLED and "mtp." not in name
    ]
    spread = names[:: len(names) // _SAMPLED_MATRICES + 1]
    return {name: source.first_values(name, _SAMPLED_VALUES).tolist() for name in spread}
