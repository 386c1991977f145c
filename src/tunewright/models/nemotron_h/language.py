"""The language model: a trunk of one-mixer layers, its head, and the multi-token prediction block."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.architecture import Language, LayerKind
from tunewright.models.layers import Linear, frozen
from tunewright.models.nemotron_h.mixers import Attention, Mamba, Mlp, RMSNorm
from tunewright.models.nemotron_h.moe import Moe
from tunewright.models.nemotron_h.stream import Stream


class Block(nn.Module):
    def __init__(self, config: Language, kind: LayerKind) -> None:
        super().__init__()
        self.kind = kind
        self.norm = _norm(config)
        self.mixer: nn.Module = (
            Mlp(config.hidden_size, config.intermediate_size, quantizable=True)
            if kind == "mlp"
            else {"mamba": Mamba, "attention": Attention, "moe": Moe}[kind](config)
        )

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if not (isinstance(self.mixer, Mamba) and stream.recompute == "selective"):
            return stream.run(self._mix, x, stream, recomputed_in="full")
        # A Mamba layer's activations are over ten times its input. Those of in_proj cost the most to make again.
        if stream.affords(sum(self.mixer.in_proj.weight.shape) * x.itemsize):
            normed, x = self.norm.branch_off(x)
            projected = self.mixer.in_proj(normed)
            return x + stream.run(self.mixer.after_projection, projected, stream, recomputed_in="selective")
        return stream.run(self._mix, x, stream, recomputed_in="selective")

    def _mix(self, x: Tensor, stream: Stream) -> Tensor:
        normed, x = self.norm.branch_off(x)
        return x + self.mixer(normed, stream)


class Embedding(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        self.weight = frozen(config.vocab_size, config.hidden_size)

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return F.embedding(ids, self.weight).to(dtype)


class Backbone(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        self.embeddings = Embedding(config)
        self.layers = nn.ModuleList(Block(config, kind) for kind in config.layers)
        self.norm_f = _norm(config)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        for layer in self.layers:
            x = layer(x, stream)
        return self.norm_f(x)


class Mtp(nn.Module):
    """One block, applied once for each depth."""

    def __init__(self, config: Language) -> None:
        super().__init__()
        self.enorm, self.hnorm = _norm(config), _norm(config)
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, kind) for kind in config.mtp_layers)
        self.final_layernorm = _norm(config)

    def forward(self, embedded: Tensor, hidden: Tensor, stream: Stream) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        for layer in self.layers:
            x = layer(x, stream)
        return self.final_layernorm(x)


def _norm(config: Language) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.layer_norm_epsilon)
