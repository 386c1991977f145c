"""Where the documents of a packed stream begin and end."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

CHUNK = 64


class SequenceBoundaries:
    """Index tensors for one pack, built once and shared by every layer.

    The scan cuts each document into chunks of its own, so no chunk holds a boundary; a document's last may be short.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.chunk_counts = [-(-length // CHUNK) for length in lengths]

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def bounds(self) -> Tensor:
        """[documents + 1]: each document's first token, then the total."""
        return self._integers([0, *accumulate(self.lengths)])

    @cached_property
    def owner(self) -> Tensor:
        """[T]: each token's document."""
        return torch.repeat_interleave(self.bounds.diff(), output_size=sum(self.lengths)).long()

    @cached_property
    def before(self) -> Tensor:
        """[T]: how many tokens of its document precede each token."""
        return torch.arange(len(self.owner), device=self.device) - self.bounds[self.owner]

    @cached_property
    def after(self) -> Tensor:
        """[T]: how many follow it."""
        return self.bounds.diff()[self.owner] - self.before - 1

    @cached_property
    def chunk_bounds(self) -> Tensor:
        """[documents + 1]: each document's first chunk, then the total."""
        return self._integers([0, *accumulate(self.chunk_counts)])

    @cached_property
    def chunk_starts(self) -> Tensor:
        """[chunks + 1]: each chunk's first token, then the total."""
        ends = list(accumulate(self.lengths))
        spans = zip(ends, self.lengths, strict=True)
        return self._integers([start for end, length in spans for start in range(end - length, end, CHUNK)] + ends[-1:])

    @cached_property
    def chunk_slots(self) -> Tensor:
        """[T]: each token's place when chunks are laid end to end at full size."""
        return self.chunk_bounds[self.owner] * CHUNK + self.before

    def chunked(self, x: Tensor) -> Tensor:
        """[T, ...] as [chunks, CHUNK, ...], with zeros after each document."""
        padded = x.new_zeros(sum(self.chunk_counts) * CHUNK, *x.shape[1:])
        return padded.index_copy_(0, self.chunk_slots, x).unflatten(0, (-1, CHUNK))

    def ahead(self, x: Tensor, steps: int) -> Tensor:
        """[T]: for each token, `x` that many tokens later in its document, or zero."""
        return torch.where(self.after >= steps, x.roll(-steps), torch.zeros_like(x))

    def _integers(self, values: list[int]) -> Tensor:
        # A blocking copy would wait for the GPU's queue to drain.
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)
