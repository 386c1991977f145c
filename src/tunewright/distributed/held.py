"""The trained tensors that a process holds, and their gradients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tunewright.weights.cut import ShardSpec

_BUCKET_VALUES = 2**25


@dataclass(frozen=True)
class ShardedParam:
    parameter: Tensor  # a DTensor if FSDP2 shards it
    cut: ShardSpec
    copies: tuple[dist.ProcessGroup, ...] = ()  # over which its gradient is still to be summed after backward
    first: bool = True  # among all its copies; this one is counted and saved

    @classmethod
    def whole(cls, parameter: Tensor) -> "ShardedParam":
        return cls(parameter, ShardSpec.all_of(parameter.shape))

    @property
    def gradient(self) -> Tensor:
        """A step without images is a zero gradient for the tower, not a skipped step."""
        if self.parameter.grad is None:
            self.parameter.grad = torch.zeros_like(self.parameter)
        return local(self.parameter.grad)


def local(x: Tensor) -> Tensor:
    """The values that are in this process, to read or to change in place."""
    return (x.to_local() if isinstance(x, DTensor) else x).detach()


def sum_gradients(tensors: Iterable[ShardedParam], dtype: torch.dtype) -> None:
    """Copies then have the same gradient to the bit, and so never drift apart."""
    alike: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    for held in tensors:
        alike[held.copies].append(held.gradient)
    for groups, gradients in alike.items():
        for bucket in _buckets(gradients) if groups else ():
            flat = (bucket[0].view(-1) if len(bucket) == 1 else torch.cat([x.flatten() for x in bucket])).to(dtype)
            for group in groups:
                dist.all_reduce(flat, group=group)
            torch._foreach_copy_([x.view(-1) for x in bucket], flat.split([x.numel() for x in bucket]))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors travel together, and a large one alone."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET_VALUES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    yield bucket
