"""A linear layer whose weight may be packed, and the low-rank adapter that may sit on it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.kernels.dropout import dropped_product
from tunewright.kernels.experts import grouped_product
from tunewright.weights.matrix import Matrix, Plain


def frozen(*shape: int, dtype: torch.dtype = torch.bfloat16) -> nn.Parameter:
    """A place for a tensor, in the hub's dtype, that loading fills."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Adapter(nn.Module):
    """scale * B A, with float32 factors. A: [rank, in]; B: [out, rank]; per expert, both have a leading axis."""

    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = nn.Parameter(a), nn.Parameter(b), scale
        self.dropout = 0.0  # of its input

    @property
    def drops(self) -> bool:
        return self.dropout > 0 and self.training

    @property
    def per_expert(self) -> bool:
        return self.a.dim() == 3

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.a.to(dtype), (self.b if self.scale == 1 else self.b * self.scale).to(dtype)

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        a, b = self.factors(x.dtype)
        if ends is None:
            return F.linear(dropped_product(x, a, self.dropout) if self.drops else F.linear(x, a), b)
        x = F.dropout(x, self.dropout) if self.drops else x
        return grouped_product(grouped_product(x, a.mT, ends), b.mT, ends)


class Linear(nn.Module):
    """With `experts`, a stack of matrices. A `packable` layer is one that `model.weights` may pack."""

    def __init__(
        self, inputs: int, outputs: int, *, experts: int = 0, bias: bool = False, quantizable: bool = False
    ) -> None:
        super().__init__()
        self.weight: Matrix = Plain(frozen(*([experts] if experts else []), outputs, inputs))
        self.bias = frozen(outputs) if bias else None
        self.quantizable = quantizable
        self.adapter: Adapter | None = None

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """For a stack, `ends` delimits each expert's rows, and an adapter that they share is left to the caller."""
        if x.dim() != 2:
            return self.forward(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        if self.adapter is None or not (ends is None or self.adapter.per_expert):
            # A frozen tower: the product adds the bias.
            if self.bias is not None and not x.requires_grad and self.weight.matmul == "bf16":
                return F.linear(x, self.weight.dense(x.dtype), self.bias.to(x.dtype))
            y = self.weight.multiply(x, ends)
        elif ends is None and self.weight.frozen and not self.adapter.drops:
            y = self.weight.multiply_adapted(x, *self.adapter.factors(x.dtype))
        else:
            y = self.adapter(x, ends) + self.weight.multiply(x, ends)
        return y if self.bias is None else y + self.bias.to(y.dtype)
