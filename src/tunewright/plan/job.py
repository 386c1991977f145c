"""The planner's input: a job's settings, its model's shape, its data's lengths and the memory that it has."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from statistics import fmean
from typing import Self

from tunewright.config.spec import Recompute, Spec
from tunewright.plan.gpus import Gpu
from tunewright.plan.shapes import ModelShape
from tunewright.training.objectives import Objective, SamplingPlan

_USABLE_SHARE = 0.95  # the rest is for the allocator's fragments and libraries' workspaces
_USABLE_SHARE_AMONG_SEVERAL = 0.9  # NCCL has buffers of its own, and a step that runs out of memory cannot be retried
SAMPLED_STEPS = 16


@dataclass(frozen=True)
class BatchStats:
    """The lengths of the examples in a job's batches."""

    typical: Sequence[Sequence[int]]  # the examples' lengths in each of the first few steps
    heaviest: Sequence[Sequence[int]]  # and in the steps with the most tokens
    longest: int  # of any example
    steps: int
    supervised_share: float = 1.0  # of the tokens
    image_share: float = 0.0
    packed_share: float = 1.0  # the most that is left of one of the first steps if its prefixes are shared
    _shares: dict[int, tuple[list[tuple[int, int]], int]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def alike(cls, length: int, batch_size: int, steps: int) -> Self:
        """Describe batches whose examples all have the same length."""
        return cls([[length] * batch_size], [[length] * batch_size], length, steps)

    @classmethod
    def sampled(cls, batches: Iterator[Sequence[int]], longest: int, steps: int, **shares: float) -> Self:
        """Describe real batches, each given as its examples' lengths."""
        first = list(islice(batches, SAMPLED_STEPS))
        return cls(first, heapq.nlargest(SAMPLED_STEPS, chain(first, batches), key=sum), longest, steps, **shares)

    @cached_property
    def step_tokens(self) -> float:
        return fmean(map(sum, self.typical))

    @cached_property
    def context(self) -> float:
        """How many tokens the average token attends to."""
        lengths = [length for step in self.typical for length in step]
        return sum(length**2 for length in lengths) / sum(lengths) / 2

    def most_tokens(self, dp: int) -> int:
        """Return the most tokens that one of `dp` data-parallel groups gets in any step."""
        return self._busiest_groups(dp)[1]

    def micro_batches(self, dp: int, limit: int) -> tuple[float, float]:
        """Return how many micro-batches the busiest group runs in an average step, and their tokens in all."""
        groups = self._busiest_groups(dp)[0]
        counts = (math.ceil(examples / max(1, limit * examples // tokens)) for tokens, examples in groups)
        return fmean(counts), fmean(tokens for tokens, _ in groups)

    def largest_micro_batch(self, dp: int, limit: int, least_count: int = 1) -> int:
        """Return the tokens of the largest micro-batch, if a step has at least `least_count` of them."""
        most = self.most_tokens(dp)
        if self._is_uniform:
            examples = most // self.longest
            count = max(least_count, math.ceil(examples / max(1, limit // self.longest)))
            return math.ceil(examples / count) * self.longest
        return max(self.longest, min(limit, most, most // least_count + self.longest))

    @cached_property
    def _is_uniform(self) -> bool:
        return self.packed_share == 1 and min(map(min, chain(self.typical, self.heaviest))) == self.longest

    def _busiest_groups(self, dp: int) -> tuple[list[tuple[int, int]], int]:
        if dp not in self._shares:
            most = max(self.longest, *(_busiest_group(step, dp)[0] for step in self.heaviest))
            self._shares[dp] = [_busiest_group(step, dp) for step in self.typical], most
        return self._shares[dp]


def _busiest_group(lengths: Sequence[int], groups: int) -> tuple[int, int]:
    """Return that group's tokens and examples, when each example, the longest first, goes to the emptiest group."""
    loads = [(0, 0)] * groups
    for length in sorted(lengths, reverse=True):
        heapq.heapreplace(loads, (loads[0][0] + length, loads[0][1] + 1))
    return max(loads)


@dataclass(frozen=True)
class JobProfile:
    """Everything that an estimate depends on, apart from the choices that the planner makes."""

    spec: Spec
    shape: ModelShape
    batches: BatchStats
    gpu: Gpu  # for its speeds
    device_bytes: int  # free for each process
    host_bytes: int = 0  # free for offloaded layers
    objective: Objective = field(default_factory=Objective)  # which adds its own memory and time
    resumes: bool = False  # whether a run has already taken steps with these settings

    @property
    def usable_bytes(self) -> float:
        alone = self.spec.parallel.processes == 1
        return self.device_bytes * (_USABLE_SHARE if alone else _USABLE_SHARE_AMONG_SEVERAL)

    @property
    def is_single_process_lora(self) -> bool:
        """Whether this is the kind of job that may offload its frozen layers."""
        return self.spec.method == "lora" and self.spec.parallel.processes == 1

    @cached_property
    def sampling(self) -> SamplingPlan | None:
        return self.objective.sampling(self.spec)

    @property
    def packed_share(self) -> float:
        """What shared prefixes leave of a step. Only a job that may offload counts on it, so as to offload less."""
        shares = self.shape.fused and self.spec.data.packing and self.spec.treats_examples_alike
        return self.batches.packed_share if shares and self.is_single_process_lora else 1

    @property
    def offloads_activations(self) -> bool:
        return self.spec.train.offload is True and not self.gpu.shares_memory

    def offloads_experts(self, mode: Recompute) -> bool:
        """Whether the input of the experts' activation waits on the host."""
        return self.spec.train.offload == "experts" and mode == "expert_activation" and not self.gpu.shares_memory

    @property
    def itemsize(self) -> int:
        return 4 if self.spec.train.dtype == "float32" else 2
