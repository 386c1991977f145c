"""Which layers are offloaded, which of them are on the GPU at each moment, and how long a pass waits for copies.

Offloaded layers take turns in a few buffers on the GPU, and share those with the activations that a pass keeps. There
are no activations when a pass starts, so every buffer then holds a layer. The forward pass gives some of the buffers
that it has used to later layers, and lends the others to activations. The backward pass gets those back.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

LEAST_BUFFERS = 2  # one for the layer that runs and one for the next. These are never lent.
_FILLED_SHARE = 0.9  # of a lent buffer, that activations fill


@dataclass(frozen=True)
class Offloading:
    """The layers that stay in host memory. Sizes are in bytes, and rates in bytes for each token."""

    layers: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    buffers: int = LEAST_BUFFERS
    room: float = 0  # for kept activations, outside the buffers
    kept_rates: tuple[float, ...] = ()  # for each layer, of the activations that are kept before the next one runs
    optional_rates: tuple[float, ...] = ()  # the same for those that are kept only if there is memory to spare

    @property
    def buffer_bytes(self) -> int:
        return max(self.sizes, default=0)

    @property
    def lendable_bytes(self) -> float:
        return _FILLED_SHARE * self.buffer_bytes * (self.buffers - LEAST_BUFFERS)

    def lent(self, tokens: float, spare_bytes: float | None) -> list[int]:
        """Return how many buffers activations may take while each layer is the latest that a forward pass has used.

        Without `spare_bytes`, the plan has proved too tight, and the buffers take all the activations that they can.
        """
        room, spare = (0, 0) if spare_bytes is None else (self.room, max(0, spare_bytes))
        rates = zip(self.kept_rates, self.optional_rates, strict=True)
        beyond = (kept * tokens + min(spare, optional * tokens) - room for kept, optional in rates)
        filled = _FILLED_SHARE * self.buffer_bytes
        return [min(math.ceil(max(0, size) / filled), self.buffers - LEAST_BUFFERS) for size in beyond]


def forward_schedule(buffers: int, lent: Sequence[int]) -> list[list[int]]:
    """Return the layers that have a buffer while each runs forward, in the order of their use.

    Here and below, layers are numbered among the offloaded ones.
    """
    schedule, stop = [], len(lent)
    for layer in reversed(range(len(lent))):
        free = buffers - lent[layer]
        stop = min(stop, layer + free)  # no layer is copied if its buffer would be lent before its use
        behind = reversed(range(layer)) if stop == len(lent) else ()
        schedule.append([*range(layer, stop), *behind][:free])
    return schedule[::-1]


def backward_order(layer: int, count: int) -> list[int]:
    """Return all layers in the order of their next use, while this one runs backward."""
    return [*range(layer, -1, -1), *range(layer + 1, count)]


def waiting_seconds(buffers: int, lent: Sequence[int], copy_seconds: Sequence[float], times: Sequence[float]) -> float:
    """Return how long a micro-batch waits for copies, which run one after another beside the arithmetic.

    `times` says when each layer would be needed if none waited: from the first layer to the last, back to the first,
    and then the first again in the next micro-batch.
    """
    backward = [backward_order(layer, len(lent))[: buffers - count] for layer, count in enumerate(lent[:-1])]
    visits = [*forward_schedule(buffers, lent), *reversed(backward)]
    arrivals = [0.0] * len(copy_seconds)
    held, clock, link = set(visits[0]), 0.0, 0.0
    for _ in range(2):  # the first micro-batch leaves the copies that the second starts with
        waited = 0.0
        for wanted, (now, later) in zip(visits, pairwise(times), strict=True):
            for layer in wanted:
                if layer not in held:
                    arrivals[layer] = link = max(link, clock) + copy_seconds[layer]
            held, wait = set(wanted), max(0.0, arrivals[wanted[0]] - clock)
            waited += wait
            clock += wait + later - now
    return waited


def layer_choices(sizes: Sequence[int], host_bytes: float) -> Iterator[tuple[int, ...]]:
    """Yield ever more layers to offload. The largest go first, evenly spaced, so those between hide their copies."""
    taken: list[int] = []
    for size in sorted(set(sizes), reverse=True):
        alike = [layer for layer, other in enumerate(sizes) if other == size]
        for count in range(1, len(alike) + 1):
            spaced = (alike[round(turn * (len(alike) - 1) / max(1, count - 1))] for turn in range(count))
            layers = sorted([*taken, *spaced])
            if sum(sizes[layer] for layer in layers) > host_bytes:
                return
            if len(layers) > LEAST_BUFFERS:
                yield tuple(layers)
        taken += alike
