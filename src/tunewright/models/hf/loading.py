"""Reading a transformers model: its weights, whose names transformers may have changed, and its parts."""

import re
from collections import Counter, defaultdict
from functools import partial
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tunewright.errors import ModelError
from tunewright.models.base import Part
from tunewright.weights.io import Checkpoint, ShardedCheckpoint
from tunewright.weights.loading import raise_on_mismatch

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_ROWS_AT_ONCE = 4096
_UNREACHED = ("audio", "indexer", "moe_statics")  # the last two only choose tokens or experts, which has no gradient


def load_pretrained(auto: Any, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    _check_experts(checkpoint)
    try:
        net, report = auto.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=False,
            use_safetensors=True,
            use_kernels=False,  # they are downloaded on first use, and some bypass adapters
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ModelError(f"transformers cannot load the weights in {checkpoint.folder}: {error}") from None
    misshapen = [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in report["mismatched_keys"]]
    raise_on_mismatch(report["missing_keys"], report["unexpected_keys"], misshapen)
    return net


def as_stored(auto: Any, checkpoint: Checkpoint, weights: ShardedCheckpoint) -> dict[str, Tensor]:
    """Return the trained tensors under the checkpoint's own names. transformers undoes its renaming and stacking."""
    net = load_pretrained(auto, checkpoint, torch.float32, torch.device("cpu"))
    parameters = dict(net.named_parameters(remove_duplicate=False))
    trained = {name: parameter for name, parameter in parameters.items() if name in weights.shapes}
    for name, parameter in trained.items():
        parameter.data = weights.read(name)

    def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undo the renaming, and the model's prefix, which loading adds if the file has none."""
        prefix, reverted = f"{net.base_model_prefix}.", revert_weight_conversion(net, tensors)
        return {name if name in checkpoint.tensors else name.removeprefix(prefix): x for name, x in reverted.items()}

    stored = renamed({name: parameter.data for name, parameter in trained.items()})
    # A file may hold a tied tensor twice, and both copies must change.
    learned = {id(parameter) for parameter in trained.values()}
    tied = {name: x.data for name, x in parameters.items() if name not in trained and id(x) in learned}
    copies = {name: x for name, x in renamed(tied).items() if name in checkpoint.tensors}
    return stored | copies


def has_own_head(checkpoint: Checkpoint, net: Any) -> bool:
    """Whether the stored head differs from the embeddings. transformers then leaves it untied, whatever the config."""
    paths, shape = {module: path for path, module in net.named_modules()}, net.get_input_embeddings().weight.shape
    alike = [name for name, info in checkpoint.tensors.items() if info.shape == shape]
    if len(alike) < 2:
        return False
    wanted = [f"{paths[layer]}.weight" for layer in (net.get_output_embeddings(), net.get_input_embeddings())]
    head, table = (max(alike, key=partial(_shared_ending, name)) for name in wanted)
    if head.split(".")[-2] != wanted[0].split(".")[-2]:  # some other matrix has that shape
        return False
    for start in range(0, shape[0], _ROWS_AT_ONCE):
        box = slice(start, min(start + _ROWS_AT_ONCE, shape[0])), slice(0, shape[1])
        if not torch.equal(*(checkpoint.read_region(name, box, torch.device("cpu")).float() for name in (head, table))):
            return True
    return False


def _shared_ending(name: str, other: str) -> int:
    return len(commonprefix([name[::-1], other[::-1]]))


def stored_name(checkpoint: Checkpoint, path: str, weight: Tensor) -> str:
    """Return the checkpoint's name for the layer at `path`. If transformers renamed it, its values identify it."""
    if f"{path}.weight" in checkpoint.tensors:
        return path
    alike = [name for name, info in checkpoint.tensors.items() if info.shape == weight.shape]
    for name in sorted(alike, key=lambda name: -_shared_ending(name, f"{path}.weight"))[:8]:
        if torch.equal(checkpoint.read(name, weight.device).to(weight.dtype), weight):
            return name.removesuffix(".weight")
    return path


def _check_experts(checkpoint: Checkpoint) -> None:
    """Name any expert that is missing or misshapen. transformers stacks them as it loads, and cannot say which."""
    stacks: dict[tuple[str, str], dict[int, tuple[int, ...]]] = defaultdict(dict)
    for name, info in checkpoint.tensors.items():
        if found := _EXPERT.fullmatch(name):
            stacks[found[1], found[3]][int(found[2])] = info.shape
    counts = Counter[str]()
    for (layer, _), shapes in stacks.items():
        counts[layer] = max(counts[layer], max(shapes) + 1)
    missing, misshapen = [], []
    for (layer, leaf), shapes in stacks.items():
        ((usual, _),) = Counter(shapes.values()).most_common(1)
        missing += [f"{layer}.{expert}.{leaf}" for expert in range(counts[layer]) if expert not in shapes]
        misshapen += [f"{layer}.{e}.{leaf} is {list(s)}, not {list(usual)}" for e, s in shapes.items() if s != usual]
    raise_on_mismatch(missing, [], misshapen)


def find_parts(net: Any, vision: bool) -> dict[nn.Module, Part]:
    """Return the part of the model that each module is in, for those that a gradient can reach."""
    language = {net.get_output_embeddings(), *net.get_decoder().modules()}
    encoder = set(net.get_encoder(modality="image").modules()) if vision else set()
    parts: dict[nn.Module, Part] = {}
    for path, layer in net.named_modules():
        in_encoder = layer in encoder and "merger" not in path
        part: Part = "language" if layer in language else "tower" if in_encoder else "projector"
        if not any(name in path for name in _UNREACHED) and not (part == "tower" and _is_unused(path, net.config)):
            parts[layer] = part
    return parts


def _is_unused(path: str, config: Any) -> bool:
    """Whether a vision module is the pooling head, or comes after the layer that LLaVA takes its features from."""
    taken, layer = getattr(config, "vision_feature_layer", None), re.search(r"layers\.(\d+)\.", path)
    if taken is None or not layer:
        return ".head." in path
    states = config.vision_config.num_hidden_layers + 1  # the embeddings come first
    return int(layer[1]) >= max(index % states for index in (taken if isinstance(taken, list) else [taken]))
