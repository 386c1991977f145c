"""Which layers are offloaded, which of them are on the GPU at each moment, and how long a pass waits for copies.

Offloaded layers share the GPU's memory with the activations that a pass keeps. There are no activations when a pass
starts, so many layers are then on the GPU already. The forward pass frees each layer that it has used, partly for
activations and partly for later layers. The backward pass frees the activations, and the first layers take their place.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self


@dataclass(frozen=True)
class Offloading:
    """The layers that stay in host memory. Sizes are in bytes, and rates in bytes for each token."""

    layers: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    room: float = 0  # on the GPU, for these layers and the kept activations together
    kept_rates: tuple[float, ...] = ()  # for each layer, of the activations up to and including the next one's
    optional_rates: tuple[float, ...] = ()  # the same for those that are kept only if there is memory to spare

    def budgets(self, tokens: float, spare_bytes: float) -> list[float]:
        """Return how much of the GPU the layers may take while each is the latest that a forward pass has used."""
        rates = zip(self.kept_rates, self.optional_rates, strict=True)
        return [self.room - kept * tokens - max(0, min(spare_bytes, optional * tokens)) for kept, optional in rates]


@dataclass(frozen=True)
class Schedule:
    """For each offloaded layer, those that are on the GPU or on their way while it runs, in the order of their use.

    Layers are numbered among the offloaded ones. The next is always included, whatever the budget.
    """

    forward: list[list[int]]
    backward: list[list[int]]

    @classmethod
    def of(cls, sizes: Sequence[int], budgets: Sequence[float]) -> Self:
        count, edges = len(sizes), list(accumulate(sizes, initial=0))

        def stop_from(start: int, budget: float) -> int:
            return bisect_right(edges, edges[start] + budget) - 1

        def start_until(stop: int, budget: float) -> int:
            return bisect_left(edges, edges[stop] - budget)

        forward, backward, stop = [], [], count
        for layer in reversed(range(count)):
            # A layer is not copied early if activations would push it out again before its use.
            stop = min(stop, max(layer + 2, stop_from(layer, budgets[layer])))
            start = start_until(stop, budgets[layer]) if stop == count else layer
            forward.append([*range(layer, stop), *reversed(range(start, layer))])
        for layer in range(count):
            budget = budgets[max(0, layer - 1)]  # the activations of later layers are gone
            start = max(0, min(layer - 1, start_until(layer + 1, budget)))
            stop = stop_from(0, budget) if start == 0 else 0
            backward.append([*reversed(range(start, layer + 1)), *range(layer + 1, stop)])
        forward.reverse()
        if count > 1 and len(forward[-1]) == 1:
            forward[-1].append(count - 2)
        return cls(forward, [forward[0], *backward[1:]])


def waiting_seconds(schedule: Schedule, copy_seconds: Sequence[float], times: Sequence[float]) -> float:
    """Return how long a micro-batch waits for copies, which run one after another beside the arithmetic.

    `times` says when each layer would be needed if none waited: from the first layer to the last, back to the first,
    and then the first again in the next micro-batch.
    """
    visits = [*schedule.forward, *reversed(schedule.backward[:-1])]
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
            if len(layers) > 2:  # two are always on the GPU
                yield tuple(layers)
        taken += alike
