"""Choosing weight storage, recomputation and pack size so that a job fits its device."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from tunewright.errors import SpecError
from tunewright.spec.job import Recompute, Spec, Storage

GIB = 2**30
_BYTES_PER_TRAINED_VALUE = 16  # float32 value, gradient and two moments
_USABLE_SHARE = 0.95  # the rest is for the allocator's fragments and libraries' workspaces
_WORKABLE_PACK_TOKENS = 8192  # in much smaller packs, most of the time goes on reading and unpacking experts
_CPU_PACK_TOKENS = 2048  # a CPU gains nothing from more


@dataclass(frozen=True)
class Footprint:
    """What a model needs, in bytes."""

    weights: Mapping[Storage, int]  # for each storage that `auto` may pick, the most exact first
    per_token: Mapping[Recompute, int]  # activations, the least recomputation first
    trained_values: int

    def fixed(self, storage: Storage) -> int:
        return self.weights[storage] + _BYTES_PER_TRAINED_VALUE * self.trained_values


@dataclass(frozen=True)
class Plan:
    storage: Storage
    recompute: Recompute
    pack_tokens: int
    capacity: int  # the most tokens that would fit
    token_bytes: int

    def spare_bytes(self, tokens: int) -> int:
        """What a pack of this size leaves for recomputing less."""
        return int((_USABLE_SHARE * self.capacity - tokens) * self.token_bytes)


def choose(spec: Spec, footprint: Footprint, free_bytes: int, longest_row: int, longest_step: int) -> Plan:
    """The most exact storage that leaves room for a workable pack, or failing that for one row; then the least
    recomputation. What the spec fixes is kept."""
    storages = list(footprint.weights) if spec.model.weights == "auto" else [spec.model.weights]
    modes = list(footprint.per_token) if spec.train.recompute == "auto" else [spec.train.recompute]
    wanted = spec.train.pack_tokens or (_CPU_PACK_TOKENS if spec.train.device == "cpu" else longest_step)
    wanted = max(longest_row, min(wanted, longest_step)) if spec.data.packing else longest_row

    def capacity(storage: Storage, mode: Recompute) -> int:
        return int((_USABLE_SHARE * free_bytes - footprint.fixed(storage)) // footprint.per_token[mode])

    workable = max(longest_row, min(wanted, _WORKABLE_PACK_TOKENS))
    for least, storage in product((workable, longest_row), storages):
        for mode in modes:
            # Splitting a step costs more than selective recomputation, but less than full.
            if (tokens := capacity(storage, mode)) >= (wanted if mode == "none" and len(modes) > 1 else least):
                pack_tokens = spec.train.pack_tokens or min(tokens, wanted)
                return Plan(storage, mode, pack_tokens, tokens, footprint.per_token[mode])

    fixed, row = footprint.fixed(storages[-1]), longest_row * footprint.per_token[modes[-1]]
    remedy = "Use a larger device, or lower data.max_length or lora.rank"
    if spec.model.weights not in ("auto", "nvfp4"):
        remedy = "Try model.weights=auto"
    elif spec.lora.experts == "per_expert":
        remedy = "Try lora.experts=shared"
    raise SpecError(
        f"This job does not fit: with model.weights={storages[-1]} it needs {fixed / GIB:.1f} GiB for weights, "
        f"adapters and optimizer, and {row / GIB:.1f} GiB for its longest row ({longest_row:,} tokens), "
        f"but the {spec.train.device} device has {_USABLE_SHARE * free_bytes / GIB:.1f} GiB to use. {remedy}."
    )
