"""The dense mixers: Mamba-2, attention and the MLP. Attribute names are the checkpoint's."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tunewright.config.architecture import Language
from tunewright.kernels.activation import relu_squared
from tunewright.kernels.attention import attend_to_cache
from tunewright.kernels.columns import split
from tunewright.kernels.conv import causal_conv, conv_step
from tunewright.kernels.norm import branch_off, rms_norm
from tunewright.kernels.scan import scan, scan_step
from tunewright.models.layers import Linear, frozen
from tunewright.models.nemotron_h.stream import Stream


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight, self.eps, self.groups = frozen(width), eps, groups

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, gate, self.groups)

    def branch_off(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return branch_off(x, self.weight, self.eps)


class Conv(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.weight = frozen(channels, 1, taps)
        self.bias = frozen(channels) if bias else None

    def forward(self, x: Tensor, stream: Stream, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if state is None:
            return stream.convolve(x, self.weight[:, 0], self.bias), None
        if stream.decoding:
            return conv_step(x, self.weight[:, 0], self.bias, state), None
        return causal_conv(x, self.weight[:, 0], self.bias, stream.documents, state)


class Mamba(nn.Module):
    def __init__(self, config: Language) -> None:
        super().__init__()
        self.config = config
        heads = config.mamba_num_heads
        self.in_proj = Linear(config.hidden_size, config.mamba_width + config.conv_width + heads)
        self.conv1d = Conv(config.conv_width, config.conv_kernel, config.use_conv_bias)
        self.A_log, self.D, self.dt_bias = frozen(heads), frozen(heads), frozen(heads)
        self.norm = RMSNorm(config.mamba_width, config.layer_norm_epsilon, config.n_groups)
        self.out_proj = Linear(config.mamba_width, config.hidden_size)

    def forward(self, hidden: Tensor, stream: Stream) -> Tensor:
        return self.after_projection(self.in_proj(hidden), stream)

    def after_projection(self, projected: Tensor, stream: Stream) -> Tensor:
        config, heads, groups = self.config, self.config.mamba_num_heads, self.config.n_groups
        conv_state, scan_state = self._states(projected, stream)
        gate, xbc, dt = split(projected, (config.mamba_width,), (config.conv_width,), (heads,))
        xbc, conv_state = self.conv1d(xbc, stream, conv_state)
        x, b, c = split(xbc, (heads, config.mamba_head_dim), *[(groups, config.ssm_state_size)] * 2)
        dt = F.softplus(dt.float() + self.dt_bias)
        if config.time_step_limit != (0.0, math.inf):
            dt = dt.clamp(*(min(limit, torch.finfo().max) for limit in config.time_step_limit))
        inputs = x, dt, -self.A_log.float().exp(), b, c, self.D.float()
        if scan_state is None:
            y = stream.scan(*inputs)
        elif stream.decoding:
            y = scan_step(*inputs, scan_state)
        else:
            y, scan_state = scan(*inputs, stream.documents, scan_state)
        if stream.cache and conv_state is not None and scan_state is not None:
            stream.cache.store(self, conv_state, scan_state)
        return self.out_proj(self.norm(y.flatten(1), gate))

    def _states(self, like: Tensor, stream: Stream) -> tuple[Tensor | None, ...]:
        if stream.cache is None:
            return None, None
        if stream.decoding:
            return stream.cache.layers[self]
        config, rows = self.config, len(stream.documents)
        return (
            like.new_zeros(rows, config.conv_kernel - 1, config.conv_width),
            like.new_zeros(rows, len(self.D), config.mamba_head_dim, config.ssm_state_size, dtype=torch.float32),
        )


class Attention(nn.Module):
    """Grouped-query and causal, with no positional encoding."""

    def __init__(self, config: Language) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, queries)
        self.k_proj = Linear(config.hidden_size, keys)
        self.v_proj = Linear(config.hidden_size, keys)
        self.o_proj = Linear(queries, config.hidden_size)

    def forward(self, hidden: Tensor, stream: Stream) -> Tensor:
        q, k, v = (
            layer(hidden).unflatten(-1, (-1, self.head_dim)) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        cache, documents = stream.cache, stream.documents
        if cache and cache.decoding:
            (keys, values), rows, last = cache.layers[self], torch.arange(len(k), device=k.device), cache.lengths - 1
            keys[rows, :, last], values[rows, :, last] = k, v
            return self.o_proj(attend_to_cache(q, keys, values, cache.lengths).flatten(1))
        if cache:
            keys, values = k.new_zeros(2, len(documents), k.shape[1], cache.room, self.head_dim)
            keys[documents.owner, :, documents.before], values[documents.owner, :, documents.before] = k, v
            cache.store(self, keys, values)
        return self.o_proj(stream.attend(q, k, v).flatten(1))


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, quantizable: bool = False) -> None:
        super().__init__()
        self.up_proj = Linear(width, inner, quantizable=quantizable)
        self.down_proj = Linear(inner, width, quantizable=quantizable)

    def forward(self, hidden: Tensor, stream: Stream) -> Tensor:
        return self.down_proj(relu_squared(self.up_proj(hidden)))
