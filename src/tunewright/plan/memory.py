"""Choosing weight storage, recomputation, streaming and pack size so that a job fits its device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tunewright.config.spec import Recompute, Spec, WeightFormat
from tunewright.errors import SpecError

GIB = 2**30
_BYTES_PER_TRAINED_VALUE = 16  # float32 value, gradient and two moments
USABLE_SHARE = 0.95  # the rest is for the allocator's fragments and libraries' workspaces
_HOST_SHARE = 0.9  # pinned memory cannot be paged out, and the rest of the process needs some
_WORKABLE_PACK_TOKENS = 8192  # in much smaller packs, most of the time goes on reading and unpacking experts
CPU_PACK_TOKENS = 2048  # a CPU gains nothing from more
AMPLE_PACK_TOKENS = 16384  # nor does a GPU gain much from more than this


@dataclass(frozen=True)
class Footprint:
    """What a model needs, in bytes."""

    weights: Mapping[WeightFormat, int]  # for each storage that `auto` may pick, the most exact first
    per_token: Mapping[Recompute, int]  # activations, the least recomputation first
    trained_values: int
    layers: Mapping[WeightFormat, Sequence[int]] = field(
        default_factory=dict
    )  # of `weights`, what each layer can stream
    teacher: int = 0

    def fixed(self, storage: WeightFormat, streamed: Sequence[int] = ()) -> int:
        """On the device. Streamed layers take turns in two slots."""
        resident = self.weights[storage] - self.on_host(storage, streamed) + self.slots(storage, streamed)
        return resident + self.teacher + _BYTES_PER_TRAINED_VALUE * self.trained_values

    def slots(self, storage: WeightFormat, streamed: Sequence[int]) -> int:
        return 2 * max((self.layers[storage][layer] for layer in streamed), default=0)

    def on_host(self, storage: WeightFormat, streamed: Sequence[int]) -> int:
        return sum(self.layers[storage][layer] for layer in streamed)


@dataclass(frozen=True)
class Plan:
    storage: WeightFormat
    recompute: Recompute
    pack_tokens: int
    capacity: int  # the most tokens that would fit
    token_bytes: int
    streamed: tuple[int, ...] = ()  # the layers whose matrices stay in host memory
    host_bytes: int = 0

    def spare_bytes(self, tokens: int) -> int:
        """What a pack of this size leaves for recomputing less."""
        return (self.capacity - tokens) * self.token_bytes


def choose(
    spec: Spec,
    footprint: Footprint,
    free_bytes: int,
    longest_row: int,
    longest_step: int,
    host_bytes: int = 0,
    ceiling: Callable[[WeightFormat, Recompute, tuple[int, ...]], float] = lambda *_: math.inf,
) -> Plan:
    """The most exact storage that leaves room for a workable pack, then the least recomputation. Failing that, the
    smallest storage, with layers streamed from `host_bytes` of memory. What the spec fixes is kept, but for a pack
    size that nothing makes room for. `ceiling` is a second limit on a pack's tokens, by a finer estimate."""
    storages = list(footprint.weights) if spec.model.weights == "auto" else [spec.model.weights]
    modes = list(footprint.per_token) if spec.train.recompute == "auto" else [spec.train.recompute]
    wanted = spec.train.pack_tokens or (CPU_PACK_TOKENS if spec.train.device == "cpu" else longest_step)
    wanted = max(longest_row, min(wanted, longest_step)) if spec.data.packing else longest_row
    workable, ample = (max(longest_row, min(wanted, most)) for most in (_WORKABLE_PACK_TOKENS, AMPLE_PACK_TOKENS))
    # Splitting a step costs more than selective recomputation, where a model has that, but less than full.
    selective = "selective" in modes[1:] and footprint.per_token["selective"] > footprint.per_token["full"]
    thrifty = modes[1:] or modes
    streamings = list(_streamings(footprint.layers.get(storages[-1], ()), _HOST_SHARE * host_bytes))

    def candidates() -> Iterator[tuple[WeightFormat, Recompute, tuple[int, ...], int]]:
        """The best first, each with the fewest tokens that make it worth taking."""
        for storage in storages:
            for mode in modes:
                if storage == storages[-1] and mode == modes[-1]:  # a few copies cost less than full recomputation
                    yield from ((storage, m, layers, ample) for m in thrifty[:-1] for layers in streamings)
                yield storage, mode, (), ample if mode == "none" and selective else workable
        yield from ((storages[-1], modes[-1], layers, ample) for layers in streamings)
        yield from ((storages[-1], modes[-1], layers, longest_row) for layers in streamings[-1:])
        for storage in storages:
            yield from ((storage, mode, (), wanted if mode == "none" and modes[1:] else longest_row) for mode in modes)

    def capacity(storage: WeightFormat, mode: Recompute, streamed: tuple[int, ...]) -> int:
        room = USABLE_SHARE * free_bytes - footprint.fixed(storage, streamed)
        return int(min(room // footprint.per_token[mode], ceiling(storage, mode, streamed)))

    for storage, mode, streamed, least in candidates():
        if capacity(storage, mode, streamed) < least:
            continue
        if spec.train.pack_tokens:  # which is worth more recomputation, but not a less exact storage
            mode = next((m for m in modes[modes.index(mode) :] if capacity(storage, m, streamed) >= wanted), mode)
        tokens, on_host = capacity(storage, mode, streamed), footprint.on_host(storage, streamed)
        pack_tokens = spec.train.pack_tokens or wanted if wanted <= tokens else tokens
        return Plan(storage, mode, pack_tokens, tokens, footprint.per_token[mode], streamed, on_host)

    storage, streamed = storages[-1], streamings[-1] if streamings else ()
    fixed, row = footprint.fixed(storage, streamed), longest_row * footprint.per_token[modes[-1]]
    row = max(row, int(USABLE_SHARE * free_bytes - fixed))  # it is at least that, if the ceiling is what refuses it
    raise SpecError(
        f"This job does not fit: with model.weights={storage} it needs {fixed / GIB:.1f} GiB for weights, adapters "
        f"and optimizer, and at least {row / GIB:.1f} GiB for its longest row ({longest_row:,} tokens), "
        f"but the {spec.train.device} device has {USABLE_SHARE * free_bytes / GIB:.1f} GiB to use. "
        + _remedy(spec, footprint.layers.get(storage, ()) if host_bytes else (), streamed, host_bytes)
    )


def _streamings(sizes: Sequence[int], host_bytes: float) -> Iterator[tuple[int, ...]]:
    """Ever more layers to stream. The largest go first, evenly spaced, so that those between hide their copies."""
    taken: list[int] = []
    for size in sorted(set(sizes), reverse=True):
        alike = [layer for layer, other in enumerate(sizes) if other == size]
        for count in range(1, len(alike) + 1):
            layers = sorted([*taken, *(alike[turn * len(alike) // count] for turn in range(count))])
            if sum(sizes[layer] for layer in layers) > host_bytes:
                return
            if len(layers) > 2:  # two would only fill their slots
                yield tuple(layers)
        taken += alike


def _remedy(spec: Spec, sizes: Sequence[int], streamed: Sequence[int], host_bytes: int) -> str:
    remedy = "Use a larger device, or lower data.max_length or lora.rank."
    if spec.model.weights not in ("auto", "nvfp4"):
        remedy = "Try model.weights=auto."
    elif spec.train.recompute not in ("auto", "full"):
        remedy = "Try train.recompute=auto."
    elif spec.lora.experts == "per_expert":
        remedy = "Try lora.experts=shared."
    elif spec.train.memory_gib:
        remedy = "Raise train.memory_gib, or lower data.max_length or lora.rank."
    if spec.objective == "distill":
        remedy += " The teacher counts among the weights, and distill.weights packs it."
    if len(streamed) < len(sizes):
        host = f"The host's {host_bytes / GIB:.1f} GiB of free memory can hold only {len(streamed)} of its layers"
        return f"{host}; with more, more would be streamed from there. {remedy}"
    return remedy
