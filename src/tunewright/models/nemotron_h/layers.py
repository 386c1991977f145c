"""Nemotron-H's own language layers: Mamba-2 and the multi-token prediction block. Attributes have the hub's names."""

import torch
from torch import Tensor, nn

from tunewright.kernels.mamba import no_recent_tokens, scan, scan_step, split_columns, step_sizes
from tunewright.models.common.context import ForwardContext
from tunewright.models.common.layers import Attention, Linear, Mlp, ResidualLayer, RMSNorm, empty_parameter
from tunewright.models.common.moe import Moe
from tunewright.models.nemotron_h.config import LanguageConfig, LayerKind
from tunewright.plan.shapes import RECENT_TOKENS


def build_layer(config: LanguageConfig, kind: LayerKind) -> ResidualLayer:
    width, eps = config.hidden_size, config.layer_norm_epsilon
    if kind == "mamba":
        return MambaLayer(kind, Mamba(config), width, eps)
    if kind == "attention":
        return ResidualLayer(kind, Attention(*config.attention_sizes), width, eps)
    if kind == "mlp":
        return ResidualLayer(kind, Mlp(width, config.intermediate_size, quantizable=True), width, eps)
    return ResidualLayer(kind, Moe(config.moe), width, eps)


class CausalConv(nn.Module):
    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.weight = empty_parameter(channels, 1, taps)
        self.bias = empty_parameter(channels) if bias else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.cache:
            return context.cache.convolve(self, x, self.weight[:, 0], self.bias, context.sequences)
        return context.convolve(x, self.weight[:, 0], self.bias)


class Mamba(nn.Module):
    """The Mamba-2 mixer: a projection, a short convolution, the scan, a gated norm and a projection back."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        self.config = config
        heads = config.mamba_num_heads
        self.in_proj = Linear(config.hidden_size, config.in_proj_width)
        self.conv1d = CausalConv(config.conv_width, config.conv_kernel, config.use_conv_bias)
        self.A_log, self.D, self.dt_bias = empty_parameter(heads), empty_parameter(heads), empty_parameter(heads)
        self.norm = RMSNorm(config.mamba_width, config.layer_norm_epsilon, config.n_groups)
        self.out_proj = Linear(config.mamba_width, config.hidden_size)

    def forward(self, hidden: Tensor, context: ForwardContext, *, keeps_only_projection: bool = False) -> Tensor:
        if keeps_only_projection:
            return context.run(self._after_projection, self.in_proj(hidden), context, recomputed_in="selective")
        return context.graphed(self, lambda x: [self._after_projection(self.in_proj(x), context)], hidden)[0]

    def _after_projection(self, projected: Tensor, context: ForwardContext) -> Tensor:
        config, heads, groups = self.config, self.config.mamba_num_heads, self.config.n_groups
        gate, xbc, dt = split_columns(projected, (config.mamba_width,), (config.conv_width,), (heads,))
        xbc = self.conv1d(xbc, context)
        x, b, c = split_columns(xbc, (heads, config.mamba_head_dim), *[(groups, config.ssm_state_size)] * 2)
        if context.cache and context.cache.decoding:
            parameters = self.dt_bias, config.time_step_limit, self.A_log
            y = scan_step(x, dt, *parameters, b, c, self.D, context.cache.lengths, *context.cache.layers[self])
            return self.out_proj(self.norm(y.flatten(1), gate))
        dt = step_sizes(dt, self.dt_bias, config.time_step_limit)
        inputs = x, dt, -self.A_log.float().exp(), b, c, self.D.float()
        if context.cache is None:
            y = context.scan(*inputs)
        else:
            empty = dt.new_zeros(len(context.sequences), heads, config.mamba_head_dim, config.ssm_state_size)
            y, state = scan(*inputs, context.sequences, empty)
            assert state is not None
            context.cache.store(self, state, no_recent_tokens(x, b, len(state), RECENT_TOKENS))
        return self.out_proj(self.norm(y.flatten(1), gate))


class MambaLayer(ResidualLayer):
    """A Mamba layer's activations are over ten times its input, so selective recomputation does not keep them."""

    mixer: Mamba

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.recompute != "selective":
            return super().forward(x, context)
        # The output of in_proj costs the most to recompute, so it is kept if there is memory to spare.
        if context.reserve(sum(self.mixer.in_proj.weight.shape) * x.itemsize):
            normed, x = self.norm.branch_off(x)
            return x + self.mixer(normed, context, keeps_only_projection=True)
        return context.run(self.mix, x, context, recomputed_in="selective")


class Mtp(nn.Module):
    """The multi-token prediction block, which is applied once for each depth."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_epsilon
        self.enorm, self.hnorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.layers = nn.ModuleList(build_layer(config, kind) for kind in config.mtp_layers)
        self.final_layernorm = RMSNorm(width, eps)

    def forward(self, embedded: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        for layer in self.layers:
            x = layer(x, context)
        return self.final_layernorm(x)
