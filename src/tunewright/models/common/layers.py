"""The dense layers that families share: linear layers with LoRA adapters, norms, attention, the MLP and the backbone.

Each is built on the meta device, and takes packed sequences as one [tokens, width] tensor.
"""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.kernels import triton as fast
from tunewright.kernels.decoding import Lora, concurrently, has_few_tokens
from tunewright.kernels.elementwise import relu_squared, rms_norm, rms_norm_with_residual
from tunewright.kernels.experts import Routing
from tunewright.kernels.matmul import dropout_matmul, grouped_matmul
from tunewright.models.common.context import ForwardContext
from tunewright.weights.matrix import DenseMatrix, Matrix, multiply_adapted


def empty_parameter(*shape: int, dtype: torch.dtype = torch.bfloat16) -> nn.Parameter:
    """Return a frozen placeholder, in the checkpoint's dtype, for loading to fill."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Adapter(nn.Module):
    """A LoRA update, scale * B A, with float32 factors.

    A is [rank, in] and B is [out, rank]. With an adapter for each expert, both have a leading axis of experts.
    """

    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = nn.Parameter(a), nn.Parameter(b), scale
        self.dropout = 0.0  # of its input
        self.mask: Tensor | None = None  # [T], in the model's dtype: 1 for the tokens that it applies to, and else 0

    @property
    def drops(self) -> bool:
        return self.dropout > 0 and self.training

    @property
    def is_plain(self) -> bool:
        """Whether it treats all tokens alike, as `multiply_adapted` does."""
        return not self.drops and self.mask is None

    @property
    def per_expert(self) -> bool:
        return self.a.dim() == 3

    @property
    def lora(self) -> Lora:
        return Lora(self.a, self.b, self.scale, self.mask)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return A and the scaled B."""
        return self.a.to(dtype), self.scaled_b(dtype)

    def scaled_b(self, dtype: torch.dtype) -> Tensor:
        return (self.b if self.scale == 1 else self.b * self.scale).to(dtype)

    def rescale(self, y: Tensor, weight: Matrix) -> Tensor:
        """Given x @ (W + scale * B A).T, return the adapted layer's output. Under LoRA that is the same."""
        return y

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        if routing is None and not self.drops and x.dim() == 2 and has_few_tokens(x):
            return fast.decoding.linear(x, None, self.lora)
        (a, b), mask = self.factors(x.dtype), self.mask
        if routing is None:
            low = dropout_matmul(x, a, self.dropout) if self.drops else F.linear(x, a)
            return F.linear(low if mask is None else low * mask[:, None], b)
        low = grouped_matmul(F.dropout(x, self.dropout) if self.drops else x, a.mT, routing.ends)
        return grouped_matmul(low if mask is None else low * mask[routing.tokens, None], b.mT, routing.ends)


class DoraAdapter(Adapter):
    """DoRA: each row of W + scale * B A is rescaled to a length that is learned, its `magnitude`.

    As in PEFT, no gradient flows through the rows' norms.
    """

    def __init__(self, a: Tensor, b: Tensor, magnitude: Tensor, scale: float) -> None:
        super().__init__(a, b, scale)
        self.magnitude = nn.Parameter(magnitude)
        self.columns_group: dist.ProcessGroup | None = None  # the processes that divide W's columns, if any do
        self._gain, self._versions = torch.empty_like(magnitude), list[int]()

    @torch.no_grad()
    def row_norms(self, weight: Matrix | Tensor, dtype: torch.dtype) -> Tensor:
        """Return the norms of the rows of W + scale * B A, without forming that matrix."""
        dense = weight.dense(dtype) if isinstance(weight, Matrix) else weight
        b, own = self.scale * self.b, self.a @ self.a.T
        squares = (b * (2 * (dense @ self.a.to(dense.dtype).T) + b @ own)).sum(1)
        squares += torch.linalg.vector_norm(dense, dim=1, dtype=torch.float32).square()
        if self.columns_group:
            dist.all_reduce(squares, group=self.columns_group)
        return squares.clamp(min=torch.finfo(torch.float32).tiny).sqrt()

    def gain(self, weight: Matrix | Tensor, dtype: torch.dtype) -> Tensor:
        """Return how much each output grows, as a share of itself. BF16 could not hold a factor so close to 1.

        Without gradients it is kept until a parameter changes, and in one tensor, which a CUDA graph can go on reading.
        """
        if torch.is_grad_enabled():
            return self.magnitude / self.row_norms(weight, dtype) - 1
        if (versions := [one._version for one in (self.a, self.b, self.magnitude)]) != self._versions:
            self._gain.copy_(self.magnitude / self.row_norms(weight, dtype) - 1)
            self._versions = versions
        return self._gain

    def rescale(self, y: Tensor, weight: Matrix) -> Tensor:
        return torch.addcmul(y, y, self.gain(weight, y.dtype).to(y.dtype))

    def update(
        self, x: Tensor, product: Tensor, weight: Matrix | Tensor, multiply: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return what to add to `product`, which is x @ W.T. With dropout, all of that comes from the dropped input."""
        if self.drops:
            product = multiply(x := F.dropout(x, self.dropout))
        a, b = self.factors(x.dtype)
        update = F.linear(F.linear(x, a), b)
        update = torch.addcmul(update, product + update, self.gain(weight, x.dtype).to(x.dtype))
        return update if self.mask is None else update * self.mask[:, None]


class Linear(nn.Module):
    """A linear layer whose weight may be quantized or offloaded. With `experts`, it is a stack of matrices."""

    def __init__(
        self, inputs: int, outputs: int, *,
        experts: int = 0, bias: bool = False, quantizable: bool = False, transposed: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight: Matrix = DenseMatrix(empty_parameter(*([experts] if experts else []), *shape))
        self.inputs, self.outputs = inputs, outputs  # of the whole matrix, even if this process holds a shard
        self.transposed = transposed  # whether a stack is held as [experts, in, out]. It then takes no adapter.
        self.bias = empty_parameter(outputs) if bias else None
        self.adds_bias = True  # false if tensor parallelism must first sum the processes' outputs
        self.quantizable = quantizable  # whether `model.weights` may quantize it
        self.adapter: Adapter | None = None

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        """Return x @ W.T, plus the adapter's update and the bias.

        For a stack, x holds the routed tokens of `routing`. An adapter that the experts share is left to the caller.
        """
        if x.dim() != 2:
            return self.forward(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        if routing is None and self.takes_few_tokens(x):
            return self.add_bias(self.for_few_tokens(x))
        ends = routing.ends if routing else None
        if self.adapter is None or (ends is not None and not self.adapter.per_expert):
            if self.bias is not None and self.adds_bias and not x.requires_grad and self.weight.matmul == "bf16":
                # In a frozen vision encoder, the matmul can add the bias itself.
                return F.linear(x, self.weight.dense(x.dtype), self.bias.to(x.dtype))
            y = self.weight.multiply(x, ends, transposed=self.transposed)
        elif ends is None and self.weight.frozen and self.adapter.is_plain:  # the usual case under LoRA
            a, b = self.adapter.factors(x.dtype)
            y = self.adapter.rescale(multiply_adapted(x, [self.weight], a, [b])[0], self.weight)
        elif isinstance(self.adapter, DoraAdapter):
            y = self.weight.multiply(x)
            y = y + self.adapter.update(x, y, self.weight, self.weight.multiply)
        else:
            y = self.adapter(x, routing) + self.weight.multiply(x, ends)
        return self.add_bias(y)

    def takes_few_tokens(self, x: Tensor) -> bool:
        """Whether `for_few_tokens` suits this input. Without an adapter it would save nothing."""
        is_exact = self.weight.matmul == "bf16" and not self.weight.fp8_matmuls
        return self.adapter is not None and not self.adapter.drops and is_exact and has_few_tokens(x)

    def for_few_tokens(self, x: Tensor, *, squared: bool = False) -> Tensor:
        """Apply the weight and the adapter, but not the bias, and then relu^2 if `squared`."""
        assert self.adapter
        weight, lora = self.weight.dense(x.dtype), self.adapter.lora
        if isinstance(self.adapter, DoraAdapter):
            lora = lora._replace(gain=self.adapter.gain(weight, x.dtype))
        return fast.decoding.linear(x, weight, lora, squared)

    def add_bias(self, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype) if self.bias is not None and self.adds_bias else y


def project(x: Tensor, *layers: Linear) -> list[Tensor]:
    """Apply several linear layers to one input, [T, in]. Under LoRA that is quicker than calling each."""
    adapters = [adapter for layer in layers if (adapter := layer.adapter) and adapter.is_plain]
    if len(adapters) < len(layers) or has_few_tokens(x):
        return [layer(x) for layer in layers]
    a, bs = torch.cat([adapter.a for adapter in adapters]).to(x.dtype), [one.scaled_b(x.dtype) for one in adapters]
    ys = multiply_adapted(x, [layer.weight for layer in layers], a, bs)
    return [layer.add_bias(one.rescale(y, layer.weight)) for layer, one, y in zip(layers, adapters, ys, strict=True)]


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight, self.eps, self.groups = empty_parameter(width), eps, groups

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, gate, self.groups)

    def branch_off(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized input and the residual, whose gradients one kernel then adds."""
        return rms_norm_with_residual(x, self.weight, self.eps)


class Attention(nn.Module):
    """Causal grouped-query attention, with no positional encoding."""

    def __init__(self, width: int, heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q_proj = Linear(width, heads * head_dim)
        self.k_proj = Linear(width, kv_heads * head_dim)
        self.v_proj = Linear(width, kv_heads * head_dim)
        self.o_proj = Linear(heads * head_dim, width)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        return context.graphed(self, lambda x: [self._attend(x, context)], hidden)[0]

    def _attend(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        q, (k, v) = concurrently(
            "keys", lambda: self.q_proj(hidden), lambda: (self.k_proj(hidden), self.v_proj(hidden))
        )
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in (q, k, v))
        y = context.cache.attend(self, q, k, v, context.sequences) if context.cache else context.attend(q, k, v)
        return self.o_proj(y.flatten(1))


class Mlp(nn.Module):
    """Two linear layers with a squared ReLU between them."""

    def __init__(self, width: int, inner: int, quantizable: bool = False) -> None:
        super().__init__()
        self.up_proj = Linear(width, inner, quantizable=quantizable)
        self.down_proj = Linear(inner, width, quantizable=quantizable)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        if context.cache and self.up_proj.takes_few_tokens(hidden):
            return self.down_proj(self.up_proj.for_few_tokens(hidden, squared=True))
        return self.down_proj(relu_squared(self.up_proj(hidden)))


class ResidualLayer(nn.Module):
    """x + mixer(norm(x)). The mixer is attention, an MLP, a mixture of experts or a family's own, as `kind` says."""

    def __init__(self, kind: str, mixer: nn.Module, width: int, eps: float) -> None:
        super().__init__()
        self.kind = kind
        self.norm = RMSNorm(width, eps)
        self.mixer = mixer

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.run(self.mix, x, context, recomputed_in="full")

    def mix(self, x: Tensor, context: ForwardContext) -> Tensor:
        normed, x = self.norm.branch_off(x)
        return x + self.mixer(normed, context)


class Backbone(nn.Module):
    """The embeddings, the layers and the final norm. `forward` takes tokens that are already embedded."""

    def __init__(self, vocabulary: int, width: int, layers: Iterable[nn.Module], eps: float) -> None:
        super().__init__()
        self.embeddings = nn.Embedding.from_pretrained(empty_parameter(vocabulary, width))
        self.layers = nn.ModuleList(layers)
        self.norm_f = RMSNorm(width, eps)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        for layer in self.layers:
            x = layer(x, context)
        return self.norm_f(x)
