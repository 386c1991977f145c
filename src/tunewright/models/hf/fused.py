"""Our layers and kernels inside transformers' Llama and its close kin.

In these families only attention mixes tokens, so with our attention a micro-batch runs packed, without padding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.kernels.attention import attend
from tunewright.kernels.elementwise import gated_silu, rms_norm
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.layers import Linear
from tunewright.models.hf.family import FUSED
from tunewright.weights.matrix import DenseMatrix

_ATTENTION = "tunewright"


def can_fuse(config: Any) -> bool:
    options = any(getattr(config, name, None) for name in ("sliding_window", "attention_dropout"))
    return config.model_type in FUSED and config.hidden_act == "silu" and not options


def fuse(net: Any) -> None:
    """Replace a loaded model's layers. Each keeps its name and its tensors."""
    for path, module in reversed(list(net.model.named_modules())):  # children first
        if isinstance(module, nn.Linear):
            layer = Linear(module.in_features, module.out_features, quantizable=".mlp." in path)
            layer.weight, layer.bias = DenseMatrix(module.weight.data), module.bias
            net.model.set_submodule(path, layer)
        elif type(module).__name__.endswith("RMSNorm"):
            net.model.set_submodule(path, _Norm(module))
        elif path.endswith(".mlp"):
            net.model.set_submodule(path, _Mlp(module))
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    net.config._attn_implementation = _ATTENTION


def run_packed(net: Any, ids: Tensor, sequences: SequenceBoundaries, dtype: torch.dtype) -> Tensor:
    """Return the head's input for each token."""
    embedded = net.get_input_embeddings()(ids[None]).to(dtype)
    inputs = {"inputs_embeds": embedded, "position_ids": sequences.position_ids[None], "sequences": sequences}
    return net.model(**inputs, use_cache=False).last_hidden_state[0]


@contextmanager
def stock_attention(net: Any) -> Iterator[None]:
    """Switch to transformers' own attention, which its padded batches and its cache need."""
    before = net.config._attn_implementation
    if before == _ATTENTION:
        net.config._attn_implementation = "sdpa"
    try:
        yield
    finally:
        if before == _ATTENTION:
            net.config._attn_implementation = before


class _Norm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.reshape(-1, x.shape[-1]), self.weight, self.eps).view(x.shape)


class _Mlp(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated_silu(self.gate_proj(x), self.up_proj(x)))


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    sequences: SequenceBoundaries,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """q, k, v: [1, heads, T, width]."""
    if dropout:  # which our kernel lacks
        rows = zip(*(m.split(list(sequences.lengths), dim=2) for m in (q, k, v)), strict=True)
        each = partial(
            F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=True
        )
        return torch.cat([each(*row).transpose(1, 2) for row in rows], dim=1), None
    q, k, v = (m.squeeze(0).transpose(0, 1) for m in (q, k, v))
    return attend(q, k, v, sequences, causal=True, scale=scaling)[None], None
