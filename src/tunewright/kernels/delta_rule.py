"""The gated delta rule, which is the recurrence of a Gated DeltaNet layer.

It restarts at each sequence, unless that continues a shared prefix.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast
from tunewright.kernels.sequences import CHUNK, SequenceBoundaries

EPS = 1e-6  # added to the squared length of a query or a key
_WIDEST_KEY = 128  # that the fast version holds in one block


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequences: SequenceBoundaries
) -> Tensor:
    """Run the recurrence S = exp(log_decay) S, then S += beta k (v - S' k)' and y = S' q, over each sequence.

    q, k: [T, key heads, key width]; v: [T, value heads, value width]; log_decay, beta: [T, value heads]. log_decay is
    float32. Each key head serves consecutive value heads. q and k are first normalized to unit length, and q is then
    divided by the square root of its width. Returns y, which is shaped like v.
    """
    is_kernel = is_fast(v) and k.shape[2] <= _WIDEST_KEY
    rule: Callable[..., tuple[Tensor, Tensor]] = fast.delta_rule.GatedDeltaRule.apply if is_kernel else _reference
    if not sequences.forks:
        return rule(q, k, v, log_decay, beta, sequences, None)[0]
    # Each level of the tree starts from its parents' last states, which follow the empty state of the roots.
    ys, states = [], log_decay.new_zeros(1, v.shape[1], k.shape[2], v.shape[2])
    inputs = (x.split([sum(own.lengths) for own in sequences.by_level]) for x in (q, k, v, log_decay, beta))
    for level, own, *tensors in zip(sequences.levels, sequences.by_level, *inputs, strict=True):
        y, last = rule(*tensors, own, states.index_select(0, sequences.parent_idx[level]))
        ys.append(y)
        states = states if level is sequences.levels[-1] else torch.cat([states, last])
    return torch.cat(ys)


def delta_rule_prefill(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequences: SequenceBoundaries
) -> tuple[Tensor, Tensor]:
    """Return `gated_delta_rule`'s output and each sequence's last state, outside autograd.

    The states are float32, [sequences, value heads, key width, value width].
    """
    if is_fast(v) and k.shape[2] <= _WIDEST_KEY:
        return fast.delta_rule.forward(q, k, v, log_decay, beta, sequences, last_states=True)[:2]
    return _reference(q, k, v, log_decay, beta, sequences)


def delta_rule_step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Take one new token of each sequence, outside autograd, and update `state` in place."""
    queries, keys = (_normalized(x).repeat_interleave(v.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (q, k))
    state.mul_(log_decay.exp()[..., None, None])
    state.addcmul_(keys.mT, beta[..., None, None] * (v[:, :, None] - keys @ state))
    return (q.shape[2] ** -0.5 * queries @ state)[:, :, 0].to(v.dtype)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequences: SequenceBoundaries,
    first: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Compute the chunked form in PyTorch (Yang et al., 2025, "Gated Delta Networks").

    Every tensor is [chunks, value heads, CHUNK, ...]. A token's update, beta (v - S' k), depends on the earlier updates
    of its chunk through a triangular system, and linearly on the state that enters the chunk.
    """

    def chunked(x: Tensor) -> Tensor:
        return sequences.chunked(x.float()).transpose(1, 2).repeat_interleave(v.shape[1] // x.shape[1], dim=1)

    queries, keys = chunked(_normalized(q) * q.shape[2] ** -0.5), chunked(_normalized(k))
    beta, decay = chunked(beta)[..., None], chunked(log_decay).cumsum(-1)[..., None]

    future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).triu(1)
    between = (decay - decay.mT).masked_fill(future, -torch.inf).exp()
    system, right = beta * (keys @ keys.mT) * between, beta * torch.cat([chunked(v), keys * decay.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(system, right, upper=False, unitriangular=True)

    last = decay[:, :, -1:]
    chunks = zip(*solved.split([v.shape[2], k.shape[2]], dim=-1), keys * (last - decay).exp(), last.exp(), strict=True)
    entering, updates, last_states = [], [], []
    for sequence, count in enumerate(sequences.chunk_counts):
        state = solved.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if first is None else first[sequence]
        for _ in range(count):
            u, w, keys_at_end, kept = next(chunks)
            entering.append(state)
            updates.append(u - w @ state)
            state = kept * state + keys_at_end.mT @ updates[-1]
        last_states.append(state)

    y = (queries @ keys.mT * between) @ torch.stack(updates) + (queries * decay.exp()) @ torch.stack(entering)
    return y.transpose(1, 2).flatten(0, 1)[sequences.chunked_idx].to(v.dtype), torch.stack(last_states)


def _normalized(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()
