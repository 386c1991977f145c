"""Cross-entropy and KL divergence, computed in chunks so that a micro-batch's logits never all exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tunewright.kernels import triton as fast
from tunewright.kernels.backend import is_fast

CHUNK = 1024  # tokens whose logits exist at once
DIVERGENCE_CHUNK = 512  # the same, with a teacher

Head = Callable[[Tensor], Tensor]


def summed_cross_entropy(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """Return the float32 cross-entropy of `head(hidden)`, summed over tokens."""

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    if is_fast(hidden) and hidden.requires_grad and len(hidden) and not head(hidden[:0].detach()).requires_grad:
        return torch.stack([_FrozenHead.apply(*chunk, head) for chunk in chunks]).sum()
    return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def token_log_probs(hidden: Tensor, targets: Tensor, head: Head, temperature: float) -> Tensor:
    """Return each target's float32 log-probability under `head(hidden)`."""

    def log_probs(hidden: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(head(hidden).float() / temperature, targets, reduction="none")

    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return torch.cat([checkpoint(log_probs, *chunk, use_reentrant=False) for chunk in chunks])


def summed_entropy_and_divergence(
    hidden: Tensor, teacher_hidden: Tensor, targets: Tensor, head: Head, teacher_head: Head, temperature: float,
    *, reverse: bool = False,
) -> Tensor:  # fmt: skip
    """Return the student's cross-entropy and KL(teacher || student), as [2] in float32, each summed over tokens.

    The temperature applies to both distributions of the divergence, but not to the cross-entropy. The `reverse`
    divergence is KL(student || teacher).
    """

    def chunk_losses(hidden: Tensor, teacher_hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_log_probs = (teacher_head(teacher_hidden).float() / temperature).log_softmax(-1)
        logits = head(hidden).float()
        pair = (logits / temperature).log_softmax(-1), teacher_log_probs
        divergence = F.kl_div(*(pair[::-1] if reverse else pair), reduction="sum", log_target=True)
        return torch.stack([F.cross_entropy(logits, targets, reduction="sum"), divergence])

    chunks = zip(
        hidden.split(DIVERGENCE_CHUNK),
        teacher_hidden.split(DIVERGENCE_CHUNK),
        targets.split(DIVERGENCE_CHUNK),
        strict=True,
    )
    return torch.stack([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks]).sum(0)


class _FrozenHead(torch.autograd.Function):
    """Cross-entropy that computes its gradient in the forward pass, so that the logits are computed only once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
        with torch.enable_grad():
            logits = head(hidden := hidden.detach().requires_grad_())
        loss, dlogits = fast.elementwise.loss_and_gradient(logits.detach(), targets)
        with torch.autograd.set_multithreading_enabled(False):  # one matmul is not worth another thread
            ctx.save_for_backward(*torch.autograd.grad(logits, hidden, dlogits))
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * dloss).to(gradient.dtype), None, None
