"""A model as transformers builds it: its tied tensors, its parts and its shape, and the tensors that it loads.

transformers has rules that rename, stack and split a checkpoint's tensors into those that the model has in memory. It
applies them to a whole checkpoint; here they are applied to one tensor at a time, and in either direction. An expert is
read by itself and stays in its stored format.
"""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from tunewright.config.spec import Spec, WeightFormat
from tunewright.errors import ModelError
from tunewright.models import lora
from tunewright.models.base import Model, Part, Reader
from tunewright.models.hf.family import transformer_shape
from tunewright.plan.shapes import Block, MatrixShape, ModelShape, Role, VisionBlock, may_learn
from tunewright.weights.io import Checkpoint, TensorInfo, WeightSource
from tunewright.weights.loading import WeightSpec, expert_name, raise_on_mismatch
from tunewright.weights.matrix import DenseMatrix, Region, StoredMatrix, concatenated

_UNREACHED = ("audio", "indexer", "moe_statics")  # the last two only choose tokens or experts, which has no gradient
_ROWS_AT_ONCE = 4096
_EXPERT = re.compile(r"(.*\.)(\d+)\.([^.]+)\.weight")
_CPU = torch.device("cpu")


def build(config: Any, dtype: torch.dtype) -> Any:
    """Return the model without its weights. Its tensors have the dtypes that loading in `dtype` would give them."""
    auto = transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM
    with init_empty_weights(include_buffers=False):
        net = auto.from_config(deepcopy(config), dtype=dtype, trust_remote_code=False)
    net.tie_weights()
    for pattern, wider in net._get_dtype_plan(dtype).items():
        for name, tensor in (*net.named_parameters(), *net.named_buffers()):
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.to(wider)
    return net.requires_grad_(False).eval()


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def tied_names(net: Any) -> dict[str, str]:
    """Return each further name of a tensor that has several, with its first name. The embeddings' comes first."""
    named = sorted(net.named_parameters(remove_duplicate=False), key=lambda one: one[0].startswith("lm_head"))
    first: dict[int, str] = {}
    return {name: first[id(x)] for name, x in named if first.setdefault(id(x), name) != name}


def tie(net: nn.Module, ties: Mapping[str, str]) -> None:
    """Make each further name refer to whatever its first name holds now."""
    for name, first in ties.items():
        (owner, _, attribute), (first_owner, _, first_attribute) = name.rpartition("."), first.rpartition(".")
        content = getattr(net.get_submodule(first_owner), first_attribute)
        setattr(net.get_submodule(owner), attribute, content)


def has_tied_head(net: Any) -> bool:
    return getattr(net.get_output_embeddings(), "weight", None) is net.get_input_embeddings().weight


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
        if not torch.equal(*(checkpoint.read_region(name, box, _CPU).float() for name in (head, table))):
            return True
    return False


def _shared_ending(name: str, other: str) -> int:
    return len(commonprefix([name[::-1], other[::-1]]))


def find_parts(net: Any) -> dict[nn.Module, Part]:
    """Return the part of the model that each module is in, for those that a gradient can reach."""
    language = {net.get_output_embeddings(), *net.get_decoder().modules()}
    encoder = set(net.get_encoder(modality="image").modules()) if has_vision(net.config) else set()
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


def measured_shape(model: Model, config: Any, spec: Spec) -> ModelShape:
    """Count the built model's weights for the planner, where the family's config is not known.

    The language model's weights that are outside its layers go with the head.
    """
    targets, parts, stored = model.lora_targets(), model.trainable(), model.stored_format()
    adapted = {targets[target] for target in lora.select(targets, spec.lora)} if spec.method == "lora" else set()
    linear = {layer for target, layer in targets.items() if target.part == "language"}
    layers = [set(block.modules()) for block in model.blocks()] or [linear]
    numbers = {module: number for number, layer in enumerate(layers) for module in layer}
    top_k = getattr(config.get_text_config(), "num_experts_per_tok", None) or 2

    groups: dict[tuple[Role, int], list[WeightSpec]] = defaultdict(list)
    for weight in model.weight_specs():
        if weight.owner in numbers:
            groups["layer", numbers[weight.owner]].append(weight)
        else:
            part = parts.get(weight, "tower")  # or anything else that the language model does not need
            groups[part if part == "tower" or part == "projector" else "head", 0].append(weight)

    def matrix(weight: WeightSpec) -> MatrixShape:
        *stack, outputs, inputs = weight.shape
        name = ".".join(weight.name.removesuffix(".weight").split(".")[-2:])
        if getattr(weight.owner, "transposed", False):
            outputs, inputs = inputs, outputs
        shape = MatrixShape(name, outputs, inputs, quantizable=weight.quantizable, adapted=weight.owner in adapted)
        return replace(shape, experts=stack[0], top_k=top_k) if stack else shape

    def block(role: Role, weights: list[WeightSpec]) -> Block:
        matrices = tuple(matrix(weight) for weight in weights if _is_matrix(weight))
        small = sum(math.prod(weight.shape) for weight in weights if not _is_matrix(weight))
        kind = VisionBlock if role in ("tower", "projector") else Block
        return kind(role, matrices, small, trained=spec.method == "full" and may_learn(role, spec))

    blocks = [block(role, weights) for (role, _), weights in groups.items()]
    width = model.embeddings.get_parameter("weight").shape[1]
    return transformer_shape(config.to_dict(), blocks, width, width, model.vocabulary, stored)


def _is_matrix(weight: WeightSpec) -> bool:
    return len(weight.shape) == 2 or (len(weight.shape) == 3 and "experts" in weight.name)


# The checkpoint's tensors


@dataclass(eq=False)
class _Origin:
    """The stored tensors that make one of the model's or, where a rule splits a tensor, several."""

    first: str  # of the model's names
    rule: Any  # transformers' `WeightConverter`, or None for a tensor that is at most renamed
    stored: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the rule's patterns

    @property
    def names(self) -> list[str]:
        return [name for names in self.stored.values() for name in names]

    @property
    def stacks_experts(self) -> bool:
        """Whether the rule only stacks experts, after joining each one's gate and up projections by rows."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.rule.operations] if self.rule else []
        stacking = [(rules.MergeModulelist, 0), (rules.Concatenate, 1)]
        return steps in (stacking, stacking[:1]) and bool(_EXPERT.fullmatch(next(iter(self.stored.values()))[0]))

    def of_expert(self, number: int) -> list[str]:
        return [self.stored[pattern][number] for pattern in self.rule.source_patterns]


class ConvertedWeights(WeightSource):
    """Has each tensor of the model's state dict, and each expert of a stack under `expert_name` as well."""

    def __init__(self, stored: WeightSource, net: Any, stacks: Mapping[str, bool]) -> None:
        """Check the tensors against `net`, which is as transformers builds it.

        `stacks` names the stacks of experts, and says of each whether its matrices are wanted transposed.
        """
        self.stored, self.files, self.is_random = stored, {}, stored.is_random
        self._net, self._stacks, self._infos = net, stacks, stored.dequantized_tensors()
        self._last: dict[str, Tensor] = {}  # what the latest rule made, since a stack is read an expert at a time
        self._lock = threading.Lock()
        self._origins: dict[str, _Origin] = {}
        self.ties = tied_names(net)
        self.tensors: dict[str, TensorInfo] = {}
        self._find_tensors()
        self._experts = {
            name: (stack, number)
            for stack in stacks
            for number in range(self.tensors[stack].shape[0])
            for name in [f"{expert_name(stack, number)}.weight"]
        }
        for name, (stack, _) in self._experts.items():
            (_, *shape), dtype = self.tensors[stack].shape, self.tensors[stack].dtype
            self.tensors[name] = TensorInfo(tuple(shape[::-1] if stacks[stack] else shape), dtype)

    # Reading

    def fingerprint(self) -> str:
        return self.stored.fingerprint()

    def weight_format(self, name: str) -> WeightFormat:
        """A tensor that needs any other rule than stacking or transposing experts is dequantized first."""
        stack, number = self._experts.get(name, (name, None))
        origin = self._origins[stack]
        if number is not None and origin.stacks_experts:
            formats = set(map(self.stored.weight_format, origin.of_expert(number)))
            return formats.pop() if len(formats) == 1 else "bf16"
        transposed = None if number is None else self._transposes(stack)
        stored = "bf16" if origin.rule and transposed is None else self.stored.weight_format(origin.names[0])
        return "bf16" if stored == "mxfp4" and not transposed else stored  # its blocks lie along the other axis

    def matrix(self, name: str, device: torch.device) -> StoredMatrix:
        stack, number = self._experts.get(name, (name, None))
        origin = self._origins[stack]
        if number is None:
            return (
                DenseMatrix(self._convert(name, device)) if origin.rule else self.stored.matrix(origin.names[0], device)
            )
        if origin.stacks_experts:
            parts = [self.stored.matrix(part, device) for part in origin.of_expert(number)]
            if self.weight_format(name) == "bf16":
                parts = [DenseMatrix(part.dense(self.tensors[name].dtype)) for part in parts]
            return concatenated(parts)
        if (transposed := self._transposes(stack)) is None or self.is_random:  # random weights are drawn whole
            expert = self._convert(stack, device)[number]
            return DenseMatrix(expert.T if self._stacks[stack] else expert)
        return self.stored.expert(origin.names[0], number, device, transposed)

    def _transposes(self, stack: str) -> bool | None:
        """Return whether to transpose each expert of a stored stack, or None if its rule does more than that."""
        origin = self._origins[stack]
        if not origin.rule:
            return self._stacks[stack]
        step, *others = origin.rule.operations
        if others or not isinstance(step, rules.Transpose) or {step.dim0, step.dim1} != {1, 2}:
            return None
        is_needless = step.check_dims and self._infos[origin.names[0]].shape == self.tensors[stack].shape
        return self._stacks[stack] == is_needless

    def read(self, name: str, device: torch.device) -> Tensor:
        return self.matrix(name, device).dense(self.tensors[name].dtype)

    def read_region(self, name: str, region: Region, device: torch.device) -> Tensor:
        if (stored := self.plain_name(name)) and self.stored.weight_format(stored) == "bf16":
            return self.stored.read_region(stored, region, device)
        return self.read(name, device)[region]

    def first_values(self, name: str, count: int) -> Tensor:
        """Sample a stored tensor that goes into this one."""
        stack, number = self._experts.get(name, (name, 0))
        origin = self._origins[stack]
        return self.stored.first_values((origin.of_expert(number) if origin.stacks_experts else origin.names)[0], count)

    def release(self) -> None:
        """Free what is kept between reads."""
        self._last = {}

    # The checkpoint's side

    def plain_name(self, name: str) -> str | None:
        """Return the checkpoint's name for a tensor, unless a rule changes more than its name."""
        origin = self._origins.get(name)
        return origin.names[0] if origin and not origin.rule else None

    def expert_names(self, stack: str) -> tuple[str, tuple[str, ...]] | None:
        """If each expert is stored by itself, return what comes before its number, and its matrices' last names."""
        if not (origin := self._origins[stack]).stacks_experts:
            return None
        found = [match for name in origin.of_expert(0) if (match := _EXPERT.fullmatch(name))]
        return found[0][1], tuple(match[3] for match in found)

    def as_stored(self, changed: Mapping[str, Reader]) -> dict[str, Callable[[], Tensor]]:
        """Given readers of some of the model's tensors, return readers of the stored tensors that hold them."""
        # A file may hold a tied tensor twice, and both copies must change.
        changed = {**changed, **{name: changed[first] for name, first in self.ties.items() if first in changed}}
        readers: dict[str, Callable[[], Tensor]] = {}
        for name, read in changed.items():
            if not (origin := self._origins.get(name)):
                continue
            if not origin.rule:
                readers[origin.names[0]] = partial(read, None)
            elif not origin.stacks_experts:
                readers |= {stored: partial(self._revert, origin, changed, stored) for stored in origin.names}
            for number in range(self.tensors[name].shape[0] if origin.stacks_experts else 0):
                start = 0
                for stored in origin.of_expert(number):
                    rows, columns = self._infos[stored].shape
                    region = slice(number, number + 1), slice(start, start + rows), slice(0, columns)
                    readers[stored], start = partial(read, region), start + rows
        return readers

    def _revert(self, origin: _Origin, changed: Mapping[str, Reader], stored: str) -> Tensor:
        names = [name for name, other in self._origins.items() if other is origin]
        tensors = {name: changed[name](None) if name in changed else self.read(name, _CPU).float() for name in names}
        reverted = rules.revert_weight_conversion(self._net, {name: x.cpu() for name, x in tensors.items()})
        prefix = f"{self._net.base_model_prefix}."  # which loading adds if the file has none
        tensor = reverted[stored if stored in reverted else prefix + stored]
        # Some rules transpose a stack only if its shape needs that, and so cannot tell whether to transpose it back.
        return (tensor if tensor.shape == self._infos[stored].shape else tensor.mT).contiguous()

    # Applying the rules

    def _convert(self, name: str, device: torch.device) -> Tensor:
        def read(stored: str) -> Tensor:
            return self.stored.matrix(stored, device).dense(self._infos[stored].dtype)

        with self._lock:
            if name not in self._last:
                self.release()
                self._last = self._apply(self._origins[name], read)
            return self._last[name].to(device)

    def _apply(self, origin: _Origin, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not origin.rule:
            return {name: read(origin.names[0]) for name, other in self._origins.items() if other is origin}
        rule = deepcopy(origin.rule)
        for pattern, names in origin.stored.items():
            for name in names:
                rule.add_tensor(origin.first, name, pattern, partial(read, name))
        made = rule.convert(origin.first, model=self._net, config=self._net.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def _find_tensors(self) -> None:
        net, wanted = self._net, self._net.state_dict()
        transforms = [] if self.is_random else get_model_conversion_mapping(net)
        origins, extra = self._group(transforms, wanted)
        net._weight_conversions = [transform for transform in transforms if transform.was_used()]

        missing, misshapen = list[str](), list[str]()
        for origin in origins:
            if origin.stacks_experts:
                made = {origin.first: self._check_experts(origin, wanted[origin.first].shape, missing, misshapen)}
            else:
                made = self._describe(origin)
            self.tensors |= made
            self._origins |= dict.fromkeys(made, origin)
        for name, first in self.ties.items():  # a file may hold a tied tensor under any one of its names
            if name in self.tensors and first not in self.tensors:
                self.tensors[first], self._origins[first] = self.tensors[name], self._origins[name]

        for name, info in self.tensors.items():
            if name not in wanted:
                extra.add(name)
            elif info.shape != wanted[name].shape or info.dtype.is_floating_point < wanted[name].is_floating_point():
                found, needed = f"{list(info.shape)} {info.dtype}", f"{list(wanted[name].shape)} {wanted[name].dtype}"
                misshapen.append(f"{self.plain_name(name) or name} is {found}, not {needed}")
        absent = wanted.keys() - self.tensors.keys() - self.ties.keys()
        report = SimpleNamespace(missing_keys=absent, unexpected_keys=extra)
        net._adjust_missing_and_unexpected_keys(report)  # it drops what the family ignores, such as an MTP block
        missing += report.missing_keys | {name for name in absent if wanted[name].is_meta}
        raise_on_mismatch(missing, report.unexpected_keys, misshapen)

    def _group(self, transforms: Sequence[Any], wanted: Mapping[str, Tensor]) -> tuple[list[_Origin], set[str]]:
        """Sort the stored tensors by the model's tensor that they go into. Return too those that go into none."""
        renamings = [one for one in transforms if isinstance(one, rules.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, rules.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        rename = partial(rules.rename_source_key, base_model_prefix=self._net.base_model_prefix, meta_state_dict=wanted)
        origins, extra = dict[str, _Origin](), set[str]()
        for stored in sorted(self._infos, key=rules.dot_natural_key):
            name, pattern = rename(stored, renamings, converters)
            if name not in wanted and stored in wanted:
                name, pattern = rename(stored, [], [])
            if name in wanted:
                origins.setdefault(name, _Origin(name, by_pattern.get(pattern))).stored[pattern].append(stored)
            else:
                extra.add(name)
        return list(origins.values()), extra

    def _describe(self, origin: _Origin) -> dict[str, TensorInfo]:
        def empty(name: str) -> Tensor:
            return torch.empty(self._infos[name].shape, dtype=self._infos[name].dtype, device="meta")

        if not origin.rule:
            return {origin.first: self._infos[origin.names[0]]}
        try:
            return {name: TensorInfo(tuple(x.shape), x.dtype) for name, x in self._apply(origin, empty).items()}
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"transformers cannot make {origin.first} from {origin.names[0]}: {error}") from None

    def _check_experts(
        self, origin: _Origin, shape: Sequence[int], missing: list[str], misshapen: list[str]
    ) -> TensorInfo:
        """Name any expert that is missing or misshapen, and describe the stack."""
        (count, rows, columns), patterns = shape, origin.rule.source_patterns
        wanted = rows // len(patterns), columns
        for pattern in patterns:
            names = origin.stored.get(pattern, [])
            if not (names and (found := _EXPERT.fullmatch(names[0]))):
                missing.append(f"{pattern} of {origin.first}")
                continue
            needed = {f"{found[1]}{number}.{found[3]}.weight" for number in range(count)}
            missing += needed.difference(names)
            misshapen += [f"{name} is beyond the {count} experts" for name in set(names) - needed]
            shapes = {name: self._infos[name].shape for name in names}
            misshapen += [f"{name} is {list(one)}, not {list(wanted)}" for name, one in shapes.items() if one != wanted]
        return TensorInfo(tuple(shape), self._infos[origin.names[0]].dtype)
