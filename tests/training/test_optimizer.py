"""Our kernel for large weights against PyTorch's own Adam, on Triton's interpreter or a GPU."""

import pytest
import torch

from tunewright.training import optimizer as module

from support.kernel_cases import forced


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_large_weights_take_pytorchs_steps(monkeypatch, kind):
    monkeypatch.setattr(module, "_LARGE", 1000)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 37, 41), (5, 7))]
    theirs = [one.detach().clone().requires_grad_() for one in ours]
    optimizer, stock = (kind(some, betas=(0.9, 0.95), weight_decay=0.1, fused=True) for some in (ours, theirs))
    for lr, clip in (1e-2, 0.3), (3e-2, 1.0), (2e-2, 0.01):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad * clip
        with forced(fast=True):
            module.take_step(optimizer, lr, torch.tensor(clip, device=device), torch.bfloat16)
        stock.param_groups[0]["lr"] = lr
        stock.step()
    assert [one.grad is None for one in ours] == [True, False]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close([optimizer.state[one] for one in ours], [stock.state[one] for one in theirs])
