"""The planner's input: a job's settings, its model's shape, its data's lengths and its GPUs."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from statistics import fmean
from typing import Self

from tunewright.config.spec import BLOCK_SCALED, Recompute, Spec
from tunewright.errors import SpecError
from tunewright.plan.shapes import MatrixShape, ModelShape
from tunewright.training.objectives import Objective, SamplingPlan

_USABLE_SHARE = 0.95  # the rest is for the allocator's fragments and libraries' workspaces
_USABLE_SHARE_AMONG_SEVERAL = 0.9  # NCCL has buffers of its own, and a step that runs out of memory cannot be retried
SAMPLED_STEPS = 16
_MOST_GPUS = 16384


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
        if self.is_uniform:
            examples = most // self.longest
            count = max(least_count, math.ceil(examples / max(1, limit // self.longest)))
            return math.ceil(examples / count) * self.longest
        return max(self.longest, min(limit, most, most // least_count + self.longest))

    @cached_property
    def is_uniform(self) -> bool:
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
class Gpu:
    """A GPU that the planner knows, with its maker's figures."""

    name: str
    gib: float  # that a process finds free
    tflops: float  # dense BF16
    memory_gbs: float  # GB/s
    link_gbs: float  # one way, to another GPU of its domain
    host_gbs: float  # from pinned host memory
    domain: int = 8  # GPUs that the link joins
    network_gbs: float = 50  # one way, for each GPU, beyond its domain
    fp8: bool = True
    shares_memory: bool = False  # with the host, so that offloading frees none

    @property
    def is_hopper(self) -> bool:
        return self.name.startswith(("H100", "H200", "GH200"))

    def emulates(self, matrix: MatrixShape) -> bool:
        """Whether a matrix's format is emulated on it. The smaller Blackwells have no block-scaled grouped matmul."""
        if matrix.matmul not in BLOCK_SCALED:
            return matrix.matmul == "fp8" and not self.fp8
        is_smaller = self.name in ("GB10", "RTX 5090", "RTX PRO 6000")
        return not (self.name in ("B200", "B300", "GB200", "GB300") or (is_smaller and not matrix.experts))


# NVLink is an option on PCIe and NVL GPUs and between GH200s, and joins few of them, so it is not counted on.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 78, 312, 2039, 300, 25, network_gbs=25, fp8=False),
        Gpu("A100-40GB", 39, 312, 1555, 300, 25, network_gbs=25, fp8=False),
        Gpu("A100 PCIe", 78, 312, 1935, 25, 25, network_gbs=12, fp8=False),
        Gpu("A100-40GB PCIe", 39, 312, 1555, 25, 25, network_gbs=12, fp8=False),
        Gpu("H100", 78, 989, 3350, 450, 55),
        Gpu("H100 PCIe", 78, 756, 2000, 50, 55, network_gbs=12),
        Gpu("H100 NVL", 92, 835, 3900, 50, 55, network_gbs=12),
        Gpu("H200", 139, 989, 4800, 450, 55),
        Gpu("H200 NVL", 139, 835, 4800, 50, 55, network_gbs=12),
        Gpu("GH200", 93, 989, 4000, 50, 200, network_gbs=25),
        Gpu("GH200-144GB", 141, 989, 4900, 50, 200, network_gbs=25),
        Gpu("B200", 177, 2250, 8000, 900, 55),
        Gpu("B300", 267, 2250, 8000, 900, 55, network_gbs=100),
        Gpu("GB200", 183, 2500, 8000, 900, 200, domain=72),
        Gpu("GB300", 275, 2500, 8000, 900, 200, domain=72, network_gbs=100),
        Gpu("GB10", 110, 100, 273, 25, 273, domain=1, network_gbs=25, shares_memory=True),
        Gpu("L40", 44, 181, 864, 25, 25, network_gbs=12),
        Gpu("L40S", 44, 362, 864, 25, 25, network_gbs=12),
        Gpu("RTX 4090", 23, 165, 1008, 12, 25, network_gbs=3),
        Gpu("RTX 5090", 31, 210, 1792, 25, 55, network_gbs=3),
        Gpu("RTX 6000 Ada", 47, 364, 960, 25, 25, network_gbs=12),
        Gpu("RTX PRO 6000", 94, 500, 1792, 50, 55, network_gbs=12),
    )
}
_IGNORED = re.compile(
    r"(?<=gh200)\W*(?:120|240|480)\W*gb"  # the memory of its CPU
    r"|nvidia|geforce|generation|blackwell|workstation|server|edition|rtx|ada|sxm\d?|hbm\d?e?|nvl72|\bac\b|[\W_]"
)
_FORM = re.compile("pcie|nvl")


def find_gpu(name: str) -> Gpu | None:
    """Find a GPU by its name, as a person or the driver spells it."""
    wanted, form = _key(name)
    for gpu in GPUS.values():
        key, own_form = _key(gpu.name)
        found = form == own_form and re.fullmatch(rf"{key.removesuffix('gb')}(\d*)(?:gi?b?)?", wanted)
        largest_gib = (1.2 if gpu.shares_memory else 1.1) * gpu.gib
        if found and (not found[1] or gpu.gib <= int(found[1]) <= largest_gib):  # the name may state its memory
            return gpu
    return None


def unknown_gpu(name: str) -> Gpu:
    """Describe a GPU that is not listed. Its links are taken to be slow, since a layout for those works anywhere."""
    return replace(GPUS["A100-40GB PCIe"], name=name, link_gbs=12, network_gbs=3)


def read_gpus(text: str) -> tuple[int | None, Gpu]:
    """Read a count and a GPU from text such as `8xH100`. A plain `H100` leaves the count open."""
    counted = re.fullmatch(r"\s*(\d{1,9})\s*[x*\u00d7]\s*(.*)", text, re.IGNORECASE)
    count, name = (int(counted[1]), counted[2]) if counted else (None, text)
    if not (gpu := find_gpu(name)):
        raise SpecError(
            f"{text!r} names no GPU that the planner knows. Write a count and a GPU, such as 8xH100. The GPUs are "
            f"{', '.join(GPUS)}. For another, name the nearest and set train.memory_gib."
        )
    if count is not None and not 1 <= count <= _MOST_GPUS:
        raise SpecError(f"{text!r}: the count of GPUs must be from 1 to {_MOST_GPUS:,}.")
    return count, gpu


def _key(name: str) -> tuple[str, list[str]]:
    """Return the name's essential part, and apart from it the form factor, which may precede or follow the memory."""
    key = _IGNORED.sub("", name.lower()).replace("dgxspark", "gb10")
    return _FORM.sub("", key), _FORM.findall(key)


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
    has_cuda_graphs: bool = False  # whether estimates assume them; the planner first searches without, then with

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
