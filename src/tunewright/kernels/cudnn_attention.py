"""cuDNN's causal attention over packed BF16 sequences, outside autograd. On Hopper it outruns FlashAttention-2.

PyTorch gives cuDNN only batches of equal lengths, so this goes through cuDNN's own Python interface. A graph is built
for upper bounds on the sizes, and reads the true lengths on the GPU, so a few graphs serve a whole run.
"""

from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import cudnn
import torch
from torch import Tensor

from tunewright.kernels.backend import send
from tunewright.kernels.sequences import SequenceBoundaries

_LEAST_SEQUENCES, _LEAST_TOKENS = 16, 2048  # that a graph is built for


class _Sizes(NamedTuple):
    """Everything that a graph depends on. The first three are upper bounds."""

    sequences: int
    tokens: int
    keys: int
    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int | None
    forks: bool
    device: torch.device


class CudnnAttention:
    """One layer's attention in one micro-batch. Its log-sum-exp is [heads, T]."""

    def __init__(self, q: Tensor, k: Tensor, sequences: SequenceBoundaries, scale: float, window: int | None) -> None:
        count = _bound(len(sequences), _LEAST_SEQUENCES)
        bounds = count, _bound(len(q), _LEAST_TOKENS), _bound(sum(sequences.path_lengths), _LEAST_TOKENS)
        self._sizes = _Sizes(*bounds, q.shape[1], k.shape[1], q.shape[2], scale, window, sequences.forks, q.device)
        self._layout = _layout(sequences, count, q.shape[1], k.shape[1], q.shape[2])

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, total = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        _graph(self._sizes, backward=False).run(*self._layout, q, k, v, out, total)
        return out, total.T

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, total: Tensor) -> list[Tensor]:
        gradients = [x.new_empty(x.shape) for x in (q, k, v)]
        _graph(self._sizes, backward=True).run(*self._layout, q, k, v, out, total.T, dout, *gradients)
        return gradients


def _bound(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


@lru_cache(maxsize=4)
def _layout(sequences: SequenceBoundaries, count: int, heads: int, kv_heads: int, width: int) -> list[Tensor]:
    """Return `count` sequences' numbers of queries and of keys, and where those and their log-sum-exp start."""
    lengths = [some + [0] * (count - len(some)) for some in (sequences.lengths, sequences.path_lengths)]
    starts, key_starts = (torch.tensor([0, *accumulate(some)]) for some in lengths)
    on_host = (
        *(torch.tensor(some, dtype=torch.int32) for some in lengths),
        starts * heads * width,
        key_starts * kv_heads * width,
        starts * heads,
    )
    return [send(x, sequences.device) for x in on_host]


@cache
def _handle(device: torch.device) -> int:
    with torch.cuda.device(device):
        return cudnn.create_handle()


class _Graph:
    def __init__(self, sizes: _Sizes, *, backward: bool) -> None:
        self._sizes, self._handle, exact = sizes, _handle(sizes.device), cudnn.data_type.FLOAT
        self._graph = graph = cudnn.pygraph(
            io_data_type=cudnn.data_type.BFLOAT16,
            intermediate_data_type=exact,
            compute_data_type=exact,
            handle=self._handle,
        )
        lengths = [graph.tensor([sizes.sequences, 1, 1, 1], [1] * 4, torch.int32) for _ in range(2)]
        starts = [graph.tensor([sizes.sequences + 1, 1, 1, 1], [1] * 4, torch.int64) for _ in range(3)]
        queries = sizes.heads, sizes.width, starts[0], torch.bfloat16
        keys = sizes.kv_heads, sizes.width, starts[1], torch.bfloat16
        totals = sizes.heads, 1, starts[2], torch.float32
        options = {"attn_scale": sizes.scale, "diagonal_band_left_bound": sizes.window, "diagonal_band_right_bound": 0}
        options |= {"use_padding_mask": True, "seq_len_q": lengths[0], "seq_len_kv": lengths[1]}
        options |= {"diagonal_alignment": cudnn.diagonal_alignment.BOTTOM_RIGHT} if sizes.forks else {}
        if backward:
            kinds = queries, keys, keys, queries, totals, queries
            q, k, v, out, total, dout = inputs = [self._input(*kind) for kind in kinds]
            options |= {"max_total_seq_len_q": sizes.tokens, "max_total_seq_len_kv": sizes.keys}
            outputs = zip(graph.sdpa_backward(q, k, v, out, dout, total, **options), (queries, keys, keys), strict=True)
        else:
            inputs = [self._input(*kind) for kind in (queries, keys, keys)]
            outputs = zip(graph.sdpa(*inputs, generate_stats=True, **options), (queries, totals), strict=True)
        self._tensors = [*lengths, *starts, *inputs, *(self._output(tensor, *kind) for tensor, kind in outputs)]
        graph.build([cudnn.heur_mode.A])
        self._workspace_bytes = graph.get_workspace_size()

    def run(self, *tensors: Tensor) -> None:
        """Take the layout, the inputs, and then the outputs, which are contiguous."""
        buffers = {ours: x.contiguous() for ours, x in zip(self._tensors, tensors, strict=True)}
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._sizes.device)
        cudnn.set_stream(self._handle, torch.cuda.current_stream(self._sizes.device).cuda_stream)
        self._graph.execute(buffers, workspace, handle=self._handle)

    def _shape_and_strides(self, heads: int, width: int) -> tuple[list[int], list[int]]:
        sequences, longest = (
            self._sizes.sequences,
            self._sizes.keys,
        )  # a tighter bound on the longest would be no faster
        return [sequences, heads, longest, width], [longest * heads * width, width, heads * width, 1]

    def _input(self, heads: int, width: int, starts: Any, dtype: torch.dtype) -> Any:
        return self._graph.tensor(*self._shape_and_strides(heads, width), dtype, ragged_offset=starts)

    def _output(self, tensor: Any, heads: int, width: int, starts: Any, dtype: torch.dtype) -> Any:
        shape, strides = self._shape_and_strides(heads, width)
        return tensor.set_output(True).set_data_type(dtype).set_dim(shape).set_stride(strides).set_ragged_offset(starts)


_graph = cache(_Graph)
