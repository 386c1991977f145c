"""The Mamba-2 scan: S = exp(dt a) S + dt x b', then y = S c + d x, restarting with each document."""

import torch
from torch import Tensor

from tunewright.kernels.choice import is_fast
from tunewright.kernels.documents import CHUNK, SequenceBoundaries


def scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    documents: SequenceBoundaries,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """x: [T, heads, width]; dt: [T, heads]; a, d: [heads]; b, c: [T, groups, size]. dt, a and d are float32.

    Given each document's incoming `state`, [documents, heads, width, size] in float32, the outgoing one is returned.
    """
    dt = documents.chunked(dt).transpose(1, 2).contiguous()
    decay = (dt * a[:, None]).cumsum(-1)  # the log of what is left of the state that entered the chunk
    if is_fast(x):
        from tunewright.kernels.triton.scan import Scan

        return Scan.apply(x, dt, decay, b, c, d, state, documents)
    return _reference(x, dt, decay, b, c, d, state, documents)


def scan_step(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor) -> Tensor:
    """The same for one new token of each document, outside autograd. `state` is updated in place."""
    if is_fast(x):
        from tunewright.kernels.triton.scan import step

        return step(x, dt, a, b, c, d, state)
    b, c = (m.float().repeat_interleave(x.shape[1] // m.shape[1], dim=1) for m in (b, c))
    state.mul_((dt * a).exp()[..., None, None]).addcmul_((dt[..., None] * x)[..., None], b[:, :, None])
    return ((state @ c[..., None])[..., 0] + d[:, None] * x).to(x.dtype)


def _reference(
    x: Tensor,
    dt: Tensor,
    decay: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    state: Tensor | None,
    documents: SequenceBoundaries,
) -> tuple[Tensor, Tensor | None]:
    """Axes: k chunk; i, j tokens of it; h head; p width; n state size. dt and decay are [k, h, i]."""
    heads_per_group = x.shape[1] // b.shape[1]
    b, c = (documents.chunked(m.float()).repeat_interleave(heads_per_group, dim=2) for m in (b, c))
    inputs = documents.chunked(x.float()) * dt.mT[..., None]

    future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).triu(1)
    between = (decay[..., :, None] - decay[..., None, :]).masked_fill(future, -torch.inf).exp()
    within = torch.einsum("khij,kjhp->kihp", torch.einsum("kihn,kjhn->khij", c, b) * between, inputs)

    to_end = (decay[..., -1:] - decay).exp().mT[..., None]
    added = torch.einsum("kjhp,kjhn->khpn", inputs * to_end, b)
    chunks = zip(decay[..., -1, None, None].exp(), added, strict=True)
    entering, leaving = [], []
    for document, count in enumerate(documents.chunk_counts):
        current = added.new_zeros(added.shape[1:]) if state is None else state[document]
        for _ in range(count):
            entering.append(current)
            kept, new = next(chunks)
            current = kept * current + new
        leaving.append(current)
    inherited = torch.einsum("kihn,khpn->kihp", c, torch.stack(entering)) * decay.exp().mT[..., None]

    y = (within + inherited).flatten(0, 1)[documents.chunk_slots] + d[:, None] * x
    return y.to(x.dtype), None if state is None else torch.stack(leaving)
