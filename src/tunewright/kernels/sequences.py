"""The boundaries of the sequences that are packed into one micro-batch."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.kernels.backend import send

CHUNK = 64  # tokens in a chunk of Mamba's scan


class SequenceBoundaries:
    """Index tensors for one micro-batch, built on first use and shared by every layer.

    The scan divides each sequence into its own chunks, so no chunk spans a boundary. A sequence's last chunk may be
    short.

    With `parents`, the sequences are the segments of a prefix tree. Each continues an earlier one, or has -1 for its
    parent. Its path is its ancestors' tokens and then its own. The convolution, the scan and attention then give what
    they would on whole paths.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, parents: Sequence[int] = ()) -> None:
        self.lengths = list(lengths)
        self.forks = max(parents, default=-1) >= 0
        self.parents = list(parents) or [-1] * len(lengths)
        self.device = device
        self.chunk_counts = [-(-length // CHUNK) for length in lengths]
        self._windows: dict[int, tuple[SequenceBoundaries, Tensor, Tensor]] = {}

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

    # The tree

    @cached_property
    def path_lengths(self) -> list[int]:
        return list(map(len, self._paths)) if self.forks else self.lengths

    @cached_property
    def cu_paths(self) -> Tensor:
        """[sequences + 1]: where each sequence's path starts in `path_idx`, then the length of that."""
        return self._to_device([0, *accumulate(self.path_lengths)]) if self.forks else self.cu_seqlens

    @cached_property
    def path_idx(self) -> Tensor:
        """The tokens of every sequence's path, one path after another."""
        return self._joined(self._paths)

    @cached_property
    def path_positions(self) -> Tensor:
        """[T]: each token's position in its path."""
        if not self.forks:
            return self.position_ids
        return self.position_ids + (self.cu_paths.diff() - self.cu_seqlens.diff())[self.seq_idx]

    @cached_property
    def leaves(self) -> Tensor:
        """[T]: how many leaves each token leads to, which is the number of examples that it is in."""
        counts = [0] * (len(self) + 1)  # the last is for the parent -1
        for sequence in reversed(range(len(self))):
            counts[sequence] = counts[sequence] or 1
            counts[self.parents[sequence]] += counts[sequence]
        return self._to_device(counts).long()[self.seq_idx]

    @cached_property
    def levels(self) -> list[slice]:
        """Consecutive runs of sequences, each of which continues only those of earlier runs."""
        starts = [0]
        for sequence, parent in enumerate(self.parents):
            if parent >= starts[-1]:
                starts.append(sequence)
        return [slice(*edges) for edges in pairwise([*starts, len(self)])]

    @cached_property
    def parent_idx(self) -> Tensor:
        """[sequences]: each sequence's parent counting from 1, or 0 if it has none."""
        return self._to_device([parent + 1 for parent in self.parents])

    @cached_property
    def by_level(self) -> "list[SequenceBoundaries]":
        return [SequenceBoundaries(self.lengths[level], self.device) for level in self.levels]

    def around_forks(self, reach: int) -> "tuple[SequenceBoundaries, Tensor, Tensor]":
        """Return a window for each sequence that has a parent, with up to `reach` tokens on either side of its start.

        The results are the windows' boundaries, their tokens, and where among those the sequences' own tokens are.
        """
        if reach not in self._windows:
            forks = [(self._paths[parent], n) for n, parent in enumerate(self.parents) if parent >= 0]
            halves = [(before[-reach:], self._paths[n][len(before) :][:reach]) for before, n in forks]
            windows = [np.concatenate(pair) for pair in halves]
            is_own = np.concatenate([np.arange(len(left) + len(right)) >= len(left) for left, right in halves])
            boundaries = SequenceBoundaries(list(map(len, windows)), self.device)
            self._windows[reach] = boundaries, self._joined(windows), self._joined([np.flatnonzero(is_own)])
        return self._windows[reach]

    @cached_property
    def _paths(self) -> list[NDArray[np.int64]]:
        paths: list[NDArray[np.int64]] = []
        for parent, edges in zip(self.parents, pairwise([0, *accumulate(self.lengths)]), strict=True):
            paths.append(np.concatenate([paths[parent], np.arange(*edges)]) if parent >= 0 else np.arange(*edges))
        return paths

    def _joined(self, indices: Sequence[NDArray[np.int64]]) -> Tensor:
        return send(torch.from_numpy(np.concatenate(indices)), self.device)

    def _to_device(self, values: list[int]) -> Tensor:
        return send(torch.tensor(values, dtype=torch.int32), self.device)
