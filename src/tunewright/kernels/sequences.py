"""The boundaries of the sequences that are packed into one micro-batch."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from tunewright.kernels.backend import send

CHUNK = 64  # tokens in a chunk of Mamba's scan


class SequenceBoundaries:
    """Index tensors for one micro-batch, built on first use and shared by every layer.

    The scan divides each sequence into its own chunks, so no chunk spans a boundary. A sequence's last chunk may be
    short.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.chunk_counts = [-(-length // CHUNK) for length in lengths]

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """[sequences + 1]: the index of each sequence's first token, then the number of tokens."""
        return self._to_device([0, *accumulate(self.lengths)])

    @cached_property
    def seq_idx(self) -> Tensor:
        """[T]: the sequence that each token belongs to."""
        return torch.repeat_interleave(self.cu_seqlens.diff(), output_size=sum(self.lengths)).long()

    @cached_property
    def position_ids(self) -> Tensor:
        """[T]: each token's position in its sequence."""
        return torch.arange(len(self.seq_idx), device=self.device) - self.cu_seqlens[self.seq_idx]

    @cached_property
    def remaining(self) -> Tensor:
        """[T]: how many tokens follow each token in its sequence."""
        return self.cu_seqlens.diff()[self.seq_idx] - self.position_ids - 1

    @cached_property
    def cu_chunks(self) -> Tensor:
        """[sequences + 1]: the index of each sequence's first chunk, then the number of chunks."""
        return self._to_device([0, *accumulate(self.chunk_counts)])

    @cached_property
    def chunk_starts(self) -> Tensor:
        """[chunks + 1]: the index of each chunk's first token, then the number of tokens."""
        ends = list(accumulate(self.lengths))
        spans = zip(ends, self.lengths, strict=True)
        starts = [start for end, length in spans for start in range(end - length, end, CHUNK)]
        return self._to_device(starts + ends[-1:])

    @cached_property
    def chunked_idx(self) -> Tensor:
        """[T]: each token's index when every chunk is padded to its full size."""
        return self.cu_chunks[self.seq_idx] * CHUNK + self.position_ids

    def chunked(self, x: Tensor) -> Tensor:
        """Reshape [T, ...] to [chunks, CHUNK, ...], padding each sequence with zeros."""
        padded = x.new_zeros(sum(self.chunk_counts) * CHUNK, *x.shape[1:])
        return padded.index_copy_(0, self.chunked_idx, x).unflatten(0, (-1, CHUNK))

    def ahead(self, x: Tensor, steps: int) -> Tensor:
        """Shift `x`, [T], left by `steps` tokens within each sequence, filling the end of each with zeros."""
        return torch.where(self.remaining >= steps, x.roll(-steps), torch.zeros_like(x))

    def _to_device(self, values: list[int]) -> Tensor:
        return send(torch.tensor(values, dtype=torch.int32), self.device)
