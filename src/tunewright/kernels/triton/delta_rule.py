"""The gated delta rule in chunks: flash-linear-attention's (FLA's) kernels, between a first and a last step of our own.

FLA solves each chunk's triangular system, carries the states and their gradients, and computes the output. It reads
dense tensors and decays in base 2, which `_prepare` makes. Our last two kernels compute the gradients of the inputs.

FLA's `chunk_bwd_dqkwg` refuses Hopper with Triton 3.4 to 3.7.0, which miscompile it, and the fused
kernel that replaces it has the same constructs. Ours avoid them. They transpose only tiles that come from memory, never
the result of a `tl.dot`; their loops are not pipelined; and no side of a matmul is under 64.

There are H value heads of width V, G key heads of width K, and Q tokens in a chunk. BK is K rounded up to a block size,
and a kernel takes BV of a value head's columns at a time. A token's update is beta (v - S' k).
"""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_bwd_dhu, chunk_gated_delta_rule_fwd_h
from fla.ops.common.chunk_o import chunk_bwd_dv_local, chunk_fwd_o
from fla.ops.gated_delta_rule import chunk_fwd_intra, chunk_fwd_wy
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
from fla.ops.gated_delta_rule.chunk_fwd_wy import chunk_gated_delta_rule_fwd_wy
from fla.utils import IS_NVIDIA_HOPPER
from torch import Tensor
from triton.language import tensor

from tunewright.kernels.delta_rule import EPS
from tunewright.kernels.mamba import gradient_allocator
from tunewright.kernels.sequences import CHUNK, SequenceBoundaries
from tunewright.kernels.triton.tiles import block, load_tile, store_tile, with_dense_rows

_LOG2_E = tl.constexpr(math.log2(math.e))
_VALUE_LAUNCH = {"BV": 64, "num_warps": 4}
_KEY_LAUNCH = {"BV": 128, "num_warps": 4}
# FLA compiles and times about 70 settings before a new machine's first step, which takes minutes. Hopper gets these.
HOPPER_SETTINGS = {
    chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk: {"BK": 64, "num_stages": 2},
    chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve: {
        "BK": 64,
        "BV": 64,
        "num_warps": 2,
        "num_stages": 2,
    },
    chunk_fwd_wy.chunk_gated_delta_rule_fwd_kernel_wy: {"num_warps": 4, "num_stages": 3},
    chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64: {"BV": 64, "num_warps": 4, "num_stages": 2},
    chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64: {"BV": 64, "num_warps": 4, "num_stages": 2},
    chunk_o.chunk_fwd_kernel_o: {"BK": 64, "BV": 64},
    chunk_o.chunk_bwd_kernel_dv_local: {"num_warps": 4, "num_stages": 2},
}


def _prefer(autotuner: Any, settings: dict[str, int]) -> None:
    """Have an autotuner try only these settings, unless FLA rules them out for the shapes at hand."""
    prune = autotuner.early_config_prune

    def preferred(configs: list[triton.Config], *args: Any, **kwargs: Any) -> list[triton.Config]:
        allowed = prune(configs, *args, **kwargs) if prune else configs
        return [config for config in allowed if settings.items() <= config.all_kwargs().items()] or allowed

    autotuner.early_config_prune = preferred


if IS_NVIDIA_HOPPER:
    for _kernel, _settings in HOPPER_SETTINGS.items():
        _prefer(_kernel.fn, _settings)


class GatedDeltaRule(torch.autograd.Function):
    """The tensors that pass between the kernels have a batch axis of length one, as FLA expects."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequences: SequenceBoundaries,
        first: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """Given each sequence's `first` state, return its last one too."""
        ctx.allocators = [gradient_allocator(x) for x in (q, k, v)]
        ctx.sequences, ctx.packing = sequences, _packing(sequences)
        y, last, saved = forward(q, k, v, log_decay, beta, sequences, first, last_states=first is not None)
        ctx.save_for_backward(*saved, first)
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dlast: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, decay, beta, inverses, scales, first = ctx.saved_tensors
        sequences, packing = ctx.sequences, ctx.packing
        dy, scale = dy.contiguous()[None], k.shape[-1] ** -0.5
        w, u = chunk_gated_delta_rule_fwd_wy(k=k, v=v, beta=beta, A=inverses, g=decay, **packing)
        states, updates, _ = chunk_gated_delta_rule_fwd_h(
            k=k, w=w, u=u, g=decay, initial_state=first, chunk_offsets=sequences.cu_chunks, **packing
        )
        del u
        dupdates = chunk_bwd_dv_local(q=q, k=k, do=dy, g=decay, scale=scale, **packing)
        dstates, dfirst, dupdates = chunk_gated_delta_rule_bwd_dhu(
            q=q, k=k, w=w, do=dy, dv=dupdates, g=decay, h0=first, dht=None if dlast is None else dlast.contiguous(),
            scale=scale, chunk_offsets=sequences.cu_chunks, **packing,
        )  # fmt: skip
        del w

        dq, dk, dv = (allocate() for allocate in ctx.allocators)
        dlog_decay, dbeta = torch.empty_like(decay[0]), torch.empty_like(beta[0])
        dscores, dgrams = torch.empty_like(inverses), torch.empty_like(inverses)
        shared = (q, k, decay, states, updates, dy, dstates, dscores, dgrams, dv, dv.stride(0), sequences.chunk_starts)
        chunks = sum(sequences.chunk_counts)
        _value_gradients[(chunks * v.shape[-2],)](
            *shared, v, beta, inverses, dupdates, dlog_decay, dbeta, scale, **_sizes(k, v), **_VALUE_LAUNCH
        )
        _key_gradients[(chunks * k.shape[-2],)](
            *shared, scales, dq, dq.stride(0), dk, dk.stride(0), scale, **_sizes(k, v), **_KEY_LAUNCH
        )
        return dq, dk, dv, dlog_decay, dbeta, None, dfirst


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequences: SequenceBoundaries,
    first: Tensor | None = None, *, last_states: bool = False,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:  # fmt: skip
    """Return the output, each sequence's last state if that is asked for, and what the backward pass needs."""
    q, k, v, decay, scales = _prepared(q, k, v, log_decay, sequences)
    beta, packing = beta.contiguous()[None], _packing(sequences)
    w, u, inverses = chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=decay, beta=beta, **packing)
    states, updates, last = chunk_gated_delta_rule_fwd_h(
        k=k, w=w, u=u, g=decay, initial_state=first, output_final_state=last_states,
        chunk_offsets=sequences.cu_chunks, **packing,
    )  # fmt: skip
    del w, u
    # Autograd forbids changes in place to a view that a function returns, so the batch axis is dropped in place.
    y = chunk_fwd_o(q=q, k=k, v=updates, h=states, g=decay, scale=k.shape[-1] ** -0.5, **packing).squeeze_(0)
    return y, last, (q, k, v, decay, beta, inverses, scales)


@lru_cache(maxsize=4)
def _packing(sequences: SequenceBoundaries) -> dict[str, Tensor]:
    """Return FLA's arguments for packed sequences. Without `chunk_indices`, it would wait for the GPU to make them."""
    starts = sequences.chunk_starts[:-1]
    indices = torch.stack([sequences.seq_idx[starts], sequences.position_ids[starts] // CHUNK], dim=1)
    return {"cu_seqlens": sequences.cu_seqlens, "chunk_indices": indices.int()}


def _prepared(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, sequences: SequenceBoundaries) -> list[Tensor]:
    """Return q and k at unit length, a dense v, the decay since the start of the chunk, and q's and k's scales."""
    q, k, v = map(with_dense_rows, (q, k, v))
    outputs = [x.new_empty(1, *x.shape) for x in (q, k, v, log_decay)] + [log_decay.new_empty(*k.shape[:2], 2)]
    _prepare[(sum(sequences.chunk_counts) * k.shape[1],)](
        q, k, v, log_decay.contiguous(), q.stride(0), k.stride(0), v.stride(0), sequences.chunk_starts, *outputs,
        EPS, **_sizes(k, v), BV=block(v.shape[-1]), num_warps=8,
    )  # fmt: skip
    return outputs


def _sizes(k: Tensor, v: Tensor) -> dict[str, int]:
    (groups, key_width), (heads, width) = k.shape[-2:], v.shape[-2:]
    return {"H": heads, "G": groups, "K": key_width, "V": width, "Q": CHUNK, "BK": max(64, block(key_width))}


@triton.jit
def _prepare(
    qs: tensor, ks: tensor, vs: tensor, log_decays: tensor, q_stride: tensor, k_stride: tensor, v_stride: tensor,
    starts: tensor, unit_qs: tensor, unit_ks: tensor, dense_vs: tensor, decays: tensor, scales: tensor, eps: tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    Q: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % G
    _, _, rows, valid = _chunk(starts, tl.program_id(0) // G, Q)
    for side in tl.static_range(2):
        x = load_tile((ks if side else qs) + group * K, rows, k_stride if side else q_stride, valid, K, BK)
        scale = tl.rsqrt(tl.sum(x.to(tl.float32) * x, 1) + eps)
        store_tile((unit_ks if side else unit_qs) + group * K, rows, G * K, valid, x * scale[:, None], K, BK)
        tl.store(scales + (rows * G + group) * 2 + side, scale, mask=valid)
    for member in tl.range(H // G, num_stages=1):
        head = group * (H // G) + member
        store_tile(
            dense_vs + head * V, rows, H * V, valid, load_tile(vs + head * V, rows, v_stride, valid, V, BV), V, BV
        )
        log_decay = tl.load(log_decays + rows * H + head, mask=valid, other=0.0)
        tl.store(decays + rows * H + head, tl.cumsum(log_decay, 0) * _LOG2_E, mask=valid)


@triton.jit
def _value_gradients(
    qs: tensor, ks: tensor, decays: tensor, states: tensor, updates: tensor, dys: tensor, dstates: tensor,
    dscores: tensor, dgrams: tensor, dvs: tensor, dv_stride: tensor, starts: tensor,
    vs: tensor, betas: tensor, inverses: tensor, dupdates: tensor, dlog_decays: tensor, dbetas: tensor, scale: tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    Q: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of v, log_decay and beta, and of q k' and k k', for one chunk and one value head.

    The updates solve (I + beta (k k' * between)) updates = beta (v - exp(decay) k state), where `between` is the decay
    from one token to a later one. `inverses` holds the inverse of the matrix on the left.
    """
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % H
    start, end, rows, valid = _chunk(starts, index // H, Q)
    decay, total = _load_decay(decays + head, start, end, H, Q)
    beta = tl.load(betas + rows * H + head, mask=valid, other=0.0).to(tl.float32)
    q = _load_chunk(qs + head // (H // G) * K, start, end, G * K, Q, K, BK)
    k = _load_chunk(ks + head // (H // G) * K, start, end, G * K, Q, K, BK)
    inverse = _load_chunk(inverses + head * Q, start, end, H * Q, Q, Q, Q)

    dscore, dsystem = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
    zero = tl.zeros((Q,), tl.float32)
    dbeta, recalled, inherited, leaving, kept = zero, zero, zero, zero, tl.zeros((BK,), tl.float32)
    for first in tl.range(0, V, BV, num_stages=1):
        column = head * V + first
        state = _load_state(states, index, first, K, V, BK, BV)
        dstate = _load_state(dstates, index, first, K, V, BK, BV)
        dy = _load_chunk(dys + column, start, end, H * V, Q, V - first, BV)
        update = _load_chunk(updates + column, start, end, H * V, Q, V - first, BV)
        # Through the state that leaves the chunk.
        kept += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        leaving += tl.sum(tl.dot(k, dstate) * update, 1)
        # Through the state that enters it, and the right side of the system.
        v = _load_chunk(vs + column, start, end, H * V, Q, V - first, BV)
        dupdate = _load_chunk(dupdates + column, start, end, H * V, Q, V - first, BV)
        inherited += tl.sum(tl.dot(q, state) * dy, 1)
        dright = tl.dot(tl.trans(inverse), dupdate)
        _store_chunk(dvs + column, start, end, dv_stride, dright * beta[:, None], V - first, BV)
        dbeta += tl.sum(dright * v, 1)
        recalled += tl.sum(tl.dot(k, state) * dright, 1)
        # Within the chunk.
        dsystem = tl.dot(dright.to(update.dtype), tl.trans(update), dsystem)
        dscore = tl.dot(dy, tl.trans(update), dscore)

    later, earlier = tl.arange(0, Q)[:, None], tl.arange(0, Q)[None, :]
    between = tl.exp2(tl.where(later >= earlier, decay[:, None] - decay[None, :], -float("inf")))
    dscore *= between * scale
    dsystem = tl.where(later > earlier, -dsystem * between, 0.0)
    _store_chunk(dscores + head * Q, start, end, H * Q, dscore, Q, Q)
    _store_chunk(dgrams + head * Q, start, end, H * Q, dsystem * beta[:, None], Q, Q)

    recalled *= tl.exp2(decay)
    leaving *= tl.exp2(total - decay)
    pairs = dsystem * tl.dot(k, tl.trans(k))
    tl.store(dbetas + rows * H + head, dbeta - recalled + tl.sum(pairs, 1), mask=valid)
    # Row and column sums come from one float32 tile, because they nearly cancel.
    pairs = pairs * beta[:, None] + tl.where(later > earlier, dscore * tl.dot(q, tl.trans(k)), 0.0)
    ddecay = inherited * tl.exp2(decay) * scale - recalled * beta + tl.sum(pairs, 1) - tl.sum(pairs, 0)
    # A token's log_decay is part of the decay of every token from it on, and of what earlier ones leave in the state.
    dlog_decay = tl.sum(tl.where(later >= earlier, ddecay[:, None], leaving[:, None]), 0)
    tl.store(dlog_decays + rows * H + head, dlog_decay + tl.sum(kept, 0) * tl.exp2(total), mask=valid)


@triton.jit
def _key_gradients(
    qs: tensor, ks: tensor, decays: tensor, states: tensor, updates: tensor, dys: tensor, dstates: tensor,
    dscores: tensor, dgrams: tensor, dvs: tensor, dv_stride: tensor, starts: tensor,
    scales: tensor, dqs: tensor, dq_stride: tensor, dks: tensor, dk_stride: tensor, scale: tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    Q: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of q and k for one chunk and one key head, summed over its value heads."""
    chunk, group = tl.program_id(0).to(tl.int64) // G, tl.program_id(0) % G
    start, end, rows, valid = _chunk(starts, chunk, Q)
    q = _load_chunk(qs + group * K, start, end, G * K, Q, K, BK)
    k = _load_chunk(ks + group * K, start, end, G * K, Q, K, BK)
    scales += (rows * G + group) * 2

    dq = tl.zeros((Q, BK), tl.float32)
    for member in tl.range(H // G, num_stages=1):
        head = group * (H // G) + member
        decay, _ = _load_decay(decays + head, start, end, H, Q)
        inherited = _through_state(dys + head * V, H * V, start, end, states, chunk * H + head, K, V, Q, BK, BV)
        dq += inherited * (tl.exp2(decay) * scale)[:, None]
        dq = tl.dot(_load_chunk(dscores + head * Q, start, end, H * Q, Q, Q, Q), k, dq)
    _store_chunk(dqs + group * K, start, end, dq_stride, _before_normalizing(dq, q, scales, valid), K, BK)

    dk = tl.zeros((Q, BK), tl.float32)
    for member in tl.range(H // G, num_stages=1):
        head = group * (H // G) + member
        decay, total = _load_decay(decays + head, start, end, H, Q)
        recalled = _through_state(dvs + head * V, dv_stride, start, end, states, chunk * H + head, K, V, Q, BK, BV)
        dk -= recalled * tl.exp2(decay)[:, None]
        leaving = _through_state(updates + head * V, H * V, start, end, dstates, chunk * H + head, K, V, Q, BK, BV)
        dk += leaving * tl.exp2(total - decay)[:, None]
        dk = tl.dot(tl.trans(_load_chunk(dscores + head * Q, start, end, H * Q, Q, Q, Q)), q, dk)
        dgram = _load_chunk(dgrams + head * Q, start, end, H * Q, Q, Q, Q)
        dk = tl.dot(tl.trans(dgram), k, tl.dot(dgram, k, dk))
    _store_chunk(dks + group * K, start, end, dk_stride, _before_normalizing(dk, k, scales + 1, valid), K, BK)


@triton.jit
def _through_state(
    xs: tensor, stride: tensor, start: tensor, end: tensor, states: tensor, index: tensor,
    K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> tensor:  # fmt: skip
    """Return the product of a chunk's rows of x, [Q, V], and the transpose of a state."""
    product = tl.zeros((Q, BK), tl.float32)
    for first in tl.range(0, V, BV, num_stages=1):
        x = _load_chunk(xs + first, start, end, stride, Q, V - first, BV)
        product = tl.dot(x, tl.trans(_load_state(states, index, first, K, V, BK, BV)), product)
    return product


@triton.jit
def _before_normalizing(dunit: tensor, unit: tensor, scales: tensor, valid: tensor) -> tensor:
    """Turn the gradient of normalized rows into that of the original rows."""
    return (dunit - unit * tl.sum(dunit * unit, 1)[:, None]) * tl.load(scales, mask=valid, other=0.0)[:, None]


@triton.jit
def _chunk(starts: tensor, chunk: tensor, Q: tl.constexpr) -> tensor:
    """Return where a chunk starts and ends, the indices of its tokens, and a mask of those that exist."""
    start, end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
    rows = start.to(tl.int64) + tl.arange(0, Q)
    return start, end, rows, rows < end


@triton.jit
def _load_decay(decays: tensor, start: tensor, end: tensor, H: tl.constexpr, Q: tl.constexpr) -> tensor:
    """Return the decay at each token of a chunk, and at its last. Past the end of a sequence it stays the same."""
    last = end.to(tl.int64) - 1
    return tl.load(decays + tl.minimum(start + tl.arange(0, Q), last) * H), tl.load(decays + last * H)


@triton.jit
def _load_state(
    states: tensor, index: tensor, first: tensor,
    K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> tensor:  # fmt: skip
    """Load BV columns of a state, [K, V]."""
    return load_tile(states + index * (K * V) + first, tl.arange(0, BK), V, tl.arange(0, BK) < K, V - first, BV)


@triton.jit
def _load_chunk(
    xs: tensor, start: tensor, end: tensor, stride: tensor, Q: tl.constexpr, width: tensor, BLOCK: tl.constexpr
) -> tensor:
    """Load a chunk's rows. Counting them from its start keeps the offsets constant, which saves registers."""
    rows = tl.arange(0, Q)
    return load_tile(xs + start.to(tl.int64) * stride, rows, stride, rows < end - start, width, BLOCK)


@triton.jit
def _store_chunk(
    xs: tensor, start: tensor, end: tensor, stride: tensor, tile: tensor, width: tensor, BLOCK: tl.constexpr
) -> None:
    rows = tl.arange(0, tile.shape[0])
    store_tile(xs + start.to(tl.int64) * stride, rows, stride, rows < end - start, tile, width, BLOCK)
