"""Inputs for each kernel, shared by the tests on Triton's interpreter, on a GPU, and of compiling."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from tunewright.kernels import backend, experts, fp8
from tunewright.kernels.attention import attend, attend_to_cache
from tunewright.kernels.elementwise import (
    gated_silu,
    norm_then_gate,
    relu_squared,
    rms_norm,
    rms_norm_with_residual,
    rotate,
)
from tunewright.kernels.experts import Activation, activate, combine, dispatch, router_logits, sort_by_expert
from tunewright.kernels.loss import summed_cross_entropy
from tunewright.kernels.mamba import causal_conv, conv_step, no_recent_tokens, scan, scan_step, split_columns
from tunewright.kernels.matmul import grouped_matmul
from tunewright.kernels.sequences import SequenceBoundaries
from tunewright.models.common.context import ForwardContext, KvCache
from tunewright.models.common.layers import Adapter, DoraAdapter, Linear, Mlp
from tunewright.models.common.moe import Moe
from tunewright.plan.shapes import MoeConfig
from tunewright.weights.matrix import FORMATS, multiply_adapted

from support.oracle import assert_near

needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="this GPU has no FP8"
)

# A prefix tree, whose forks fall inside chunks and within a convolution's reach of each other, and then padding
TREE_LENGTHS, TREE_PARENTS = [70, 5, 64, 2, 131, 1, 9, 66, 1, 3], [-1, -1, -1, 0, 0, 2, 2, 3, 3, -1]


def forced(*, fast):
    """Make every operation take its fast version, or its reference, whatever the device and dtype."""
    return mock.patch.object(backend, "_forced", fast)


class Cases:
    """Each method returns a function and its inputs."""

    def __init__(self, lengths, dtype, device, parents=()):
        self.sequences, self.tokens = SequenceBoundaries(lengths, torch.device(device), parents), sum(lengths)
        self.dtype, self.device = dtype, device

    def random(self, *shape, exact=False):
        return torch.randn(shape, device=self.device).to(torch.float32 if exact else self.dtype)

    def routing(self, count, k):
        scores = self.random(self.tokens, count, exact=True)
        scores[:, [0, count // 2, -1]], scores[:, 1] = -100, 100  # three get no token, and one gets all
        return sort_by_expert(scores.topk(k)[1], count)

    def scan(self, heads, width, groups, size, state):
        def function(xbc, dt, a, d, state=None):  # x, b and c are slices of one tensor, as in the model
            x, b, c = split_columns(xbc, (heads, width), (groups, size), (groups, size))
            return scan(x, dt, a, b, c, d, self.sequences, state)

        inputs = {
            "xbc": self.random(self.tokens, heads * width + 2 * groups * size),
            "dt": (1.5 * self.random(self.tokens, heads, exact=True) - 4).exp(),
            "a": -(1.5 * self.random(heads, exact=True)).exp(),
            "d": self.random(heads, exact=True),
        }
        incoming = {"state": self.random(len(self.sequences), heads, width, size, exact=True)} if state else {}
        return function, inputs | incoming

    def conv(self, channels, state, bias=True):
        def function(wide, weight, bias=None, state=None):
            return causal_conv(split_columns(wide, (16,), (channels,))[1], weight, bias, self.sequences, state)

        inputs = {"wide": self.random(self.tokens, 16 + channels), "weight": self.random(channels, 4)}
        inputs |= {"bias": self.random(channels)} if bias else {}
        return function, inputs | ({"state": self.random(len(self.sequences), 3, channels)} if state else {})

    def norm(self, channels, groups, gated):
        def function(x, weight, wide=None):
            gate = None if wide is None else split_columns(wide, (channels,), (16,))[0]
            return rms_norm(x, weight, 1e-5, gate, groups)

        inputs = {"x": self.random(self.tokens, channels), "weight": self.random(channels)}
        return function, inputs | ({"wide": self.random(self.tokens, channels + 16)} if gated else {})

    def residual(self, channels):
        return partial(rms_norm_with_residual, eps=1e-5), self.norm(channels, 1, gated=False)[1]

    def experts(self, count, k, width, inner, shift):
        routing = self.routing(count, k)

        def function(x, weights, up, down, shift=None):
            hidden = grouped_matmul(dispatch(x, routing), up.mT, routing.ends)
            active, total = activate(hidden, weights, shift, routing)
            return combine(grouped_matmul(active, down.mT, routing.ends), routing), total

        inputs = {
            "x": self.random(self.tokens, width),
            "weights": self.random(self.tokens, k, exact=True).sigmoid(),
            "up": self.random(count, inner, width) * width**-0.5,
            "down": self.random(count, width, inner) * inner**-0.5,
        }
        return function, inputs | ({"shift": self.random(self.tokens, inner)} if shift else {})

    def bare_steps(self, count, k, width, inner):
        """Outside autograd."""
        routing = self.routing(count, k)

        def function(rows, weights, up, down):
            squares = experts.relu_squared_matmul(rows, up.mT, routing.ends)
            gradients = experts.relu_squared_gradients(rows, down, routing.ends, squares)
            return squares, *gradients, experts.weighted_sum(rows, weights, routing)

        inputs = self.experts(count, k, width, inner, shift=False)[1]
        del inputs["x"]
        return torch.no_grad()(function), inputs | {"rows": self.random(self.tokens * k, width)}

    def swiglu(self, count, k, inner, clamped):
        routing = self.routing(count, k)

        def clamped_swiglu(hidden):
            gate, up = hidden[:, ::2].clamp(max=1.5), hidden[:, 1::2].clamp(-1.5, 1.5)
            return (up + 1) * gate * (1.702 * gate).sigmoid()

        activation = Activation(lambda hidden: gated_silu(*hidden.chunk(2, dim=1)), "swiglu")
        inputs = {"hidden": self.random(self.tokens * k, 2 * inner), "weights": self.random(self.tokens, k, exact=True)}
        if clamped:
            activation = Activation(clamped_swiglu, "clamped_swiglu", 1.702, 1.5, self.random(count, 2 * inner))
        inputs |= {"shift": self.random(self.tokens, 2 * inner)} if clamped or inner % 3 == 0 else {}
        return lambda hidden, weights, shift=None: activate(hidden, weights, shift, routing, activation), inputs

    def rotary(self, heads, width, half, norm):
        """The heads lie apart, as Qwen3.5's queries do."""
        angles, weight = self.random(self.tokens, half), self.random(width) if norm else None
        inputs = {"x": self.random(self.tokens, heads, 2 * width)}
        return lambda x: rotate(x[..., :width], angles.cos(), angles.sin(), weight, 1e-5), inputs

    def gated_norm(self, heads, width):
        inputs = {name: self.random(self.tokens, heads, width) for name in ("x", "gate")}
        return partial(norm_then_gate, weight=self.random(width), eps=1e-5), inputs

    def attention(self, heads, key_heads, width, causal, window=None, sinks=False):
        inputs = {name: self.random(self.tokens, heads if name == "q" else key_heads, width) for name in "qkv"}
        inputs |= {"sinks": 2 + self.random(heads)} if sinks else {}
        return partial(attend, sequences=self.sequences, causal=causal, window=window), inputs

    def router(self, width, count):
        return router_logits, {"x": self.random(self.tokens, width), "weight": self.random(count, width)}

    def choice(self, count, k):
        def function(scores):
            return scores.gather(1, experts.best_experts(scores, k, self.dtype)).sort().values

        return function, {"scores": self.random(self.tokens, count, exact=True) - 1}

    def relu_squared(self, width):
        return relu_squared, {"x": self.random(self.tokens, width)}

    def gated_silu(self, width):
        return gated_silu, {"gate": self.random(1, self.tokens, width), "x": self.random(1, self.tokens, width)}

    def loss(self, width, vocabulary):
        head = self.random(width, vocabulary) * width**-0.5
        targets = torch.randint(vocabulary, (self.tokens,), device=self.device)

        def function(hidden):
            return summed_cross_entropy(hidden, targets, lambda x: x @ head.to(x.dtype))

        return function, {"hidden": self.random(self.tokens, width)}

    def frozen(self, weight_format, count, width, inner, fp8_matmuls=False):
        """A stack of experts or, with a count of 0, one matrix with an adapter."""
        dense = self.random(*([count] if count else []), inner, width) * width**-0.5
        if weight_format.endswith(" tiles"):
            matrix = self._with_grid(FORMATS[weight_format.removesuffix(" tiles")].of(dense))
        else:
            matrix = FORMATS[weight_format].of(dense.bfloat16() if weight_format == "compressed" else dense)
        matrix.fp8_matmuls = fp8_matmuls
        if not count:
            factors = {"a": self.random(32, width) * width**-0.5, "b": self.random(inner, 32) / 6}
            return lambda x, a, b: multiply_adapted(x, [matrix], a, [b])[0], {
                "x": self.random(self.tokens, width)
            } | factors
        routing = self.routing(count, 3)
        return lambda x: matrix.multiply(x, routing.ends), {"x": self.random(3 * self.tokens, width)}

    def _with_grid(self, matrix):
        """Give FP8 a scale for each block of up to 128 x 128, or NVFP4 one for each half of its rows."""
        (*others, scale), (*stack, height, width) = matrix.parts, matrix.shape
        grid = (2, 1) if len(others) == 2 else [size // math.gcd(size, 128) for size in (height, width)]
        return type(matrix)(*others, scale[..., None, None] * (0.5 + self.random(*stack, *grid, exact=True).sigmoid()))

    def trained(self, matmul, count, inputs, outputs):
        """A float32 master's three matmuls. Each expert's tokens and weights have a size of their own."""
        self.ends = self.routing(count, 2).ends if count else None
        x, weight = self.random(self.tokens * (2 if count else 1), inputs), self.random(outputs, inputs, exact=True)
        x *= torch.linspace(1, 9, len(x), device=self.device)[:, None]
        if count:
            weight = self.random(count, outputs, inputs, exact=True) * (1 + self.random(count, 1, 1).abs())
        matrix, ends = FORMATS["bf16"](weight), self.ends
        matrix.matmul = matmul

        def function(x, weight):
            matrix.parts._parameters["0"] = weight
            return matrix.multiply(x, ends)

        return function, {"x": x, "weight": weight}

    def two_micro_batches(self, *sizes):
        """The weight's gradient after one backward pass, and after another has added to it."""
        multiply, inputs = self.trained(*sizes)

        def function(x, weight, dy):
            weight, found = weight.detach().requires_grad_(), []
            for micro_batch in x, x.flip(1):
                multiply(micro_batch, weight).backward(dy)
                found.append(weight.grad.clone())
            return tuple(found)

        return function, inputs | {"dy": self.random(len(inputs["x"]), sizes[-1])}

    def fp8_steps(self, count, k, width):
        """Outside autograd."""
        routing = self.routing(count, k)

        def function(x, hidden, weights, dactive):
            active, total = fp8.activate(hidden, weights, x, routing)
            dhidden, *gradients = fp8.activate_gradients(hidden, weights, x, dactive, x, routing)
            rows = (rows.values.float() * rows.scales[:, None] for rows in (fp8.dispatch(x, routing), active, dhidden))
            return *rows, total, *gradients

        inputs = {name: self.random(self.tokens * k, width) for name in ("hidden", "dactive")}
        inputs |= {"x": self.random(self.tokens, width), "weights": self.random(self.tokens, k, exact=True).sigmoid()}
        return torch.no_grad()(function), inputs

    def decoding(self, heads, width, groups, size):
        """Outside autograd: nine steps of each sequence, from lengths at which the state is and is not written."""
        rows, channels = len(self.sequences), heads * width + 2 * groups * size

        def function(xbc, weight, bias, conv_state, dt, a, d, state):
            conv_state, state, recent, ys = conv_state.clone(), state.clone(), None, []
            for step, (xbc_, dt_) in enumerate(zip(xbc.chunk(9), dt.log().chunk(9), strict=True)):
                x, b, c = conv_step(xbc_, weight, bias, conv_state).split([heads * width, *[groups * size] * 2], dim=1)
                x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (groups, -1)), c.unflatten(1, (groups, -1))
                recent = no_recent_tokens(x, b, rows, 3) if recent is None else recent
                lengths = torch.tensor(self.sequences.lengths, device=self.device) + step
                ys.append(scan_step(x, dt_, d, (0.001, 0.5), (-a).log(), b, c, d, lengths, state, recent))
            return *ys, conv_state

        inputs = Cases([9] * rows, self.dtype, self.device).scan(heads, width, groups, size, state=True)[1]
        inputs |= {"weight": self.random(channels, 4), "bias": self.random(channels)}
        return torch.no_grad()(function), inputs | {"conv_state": self.random(rows, 3, channels)}

    def decoding_attention(self, heads, key_heads, width, window=None, sinks=False):
        lengths = torch.randint(1, 301, (self.tokens,), device=self.device)

        def function(q, k, v, keys, values, sinks=None):
            cache = keys.clone(), values.clone()
            return attend_to_cache(q, k, v, *cache, lengths, window=window, sinks=sinks), *cache

        inputs = self.attention(heads, key_heads, width, True, window, sinks)[1]
        inputs |= {name: self.random(self.tokens, key_heads, 300, width) for name in ("keys", "values")}
        return torch.no_grad()(function), inputs

    def _filled(self, module, weight_format, rank, masked, dora=False):
        """Give a module's linear layers weights and, with a rank, adapters."""
        mask = (torch.arange(self.tokens, device=self.device) % 3 != 1).to(self.dtype) if masked else None
        for layer in [one for one in module.modules() if isinstance(one, Linear)]:
            dense = self.random(*layer.weight.shape) * layer.inputs**-0.5
            layer.weight = FORMATS[weight_format if layer.quantizable else "bf16"].of(dense)
            if rank:
                a, b = self.random(rank, layer.inputs, exact=True), self.random(layer.outputs, rank, exact=True)
                a, b = a * layer.inputs**-0.5, b * rank**-0.5
                layer.adapter = DoraAdapter(a, b, 1 + b[:, 0], 0.5) if dora else Adapter(a, b, 0.5)
                layer.adapter.mask = mask
        return module

    def decoding_linear(self, inputs, outputs, rank):
        layer = self._filled(Linear(inputs, outputs), "bf16", rank, masked=False)
        return torch.no_grad()(lambda x: layer(x)), {"x": self.random(self.tokens, inputs)}

    def decoding_dora(self, width, inner, rank, masked):
        mlp = self._filled(Mlp(width, inner), "bf16", rank, masked, dora=True)
        context = ForwardContext(self.sequences, self.tokens, cache=KvCache(self.sequences.cu_seqlens.diff(), 0))
        return torch.no_grad()(lambda x: mlp(x, context)), {"x": self.random(self.tokens, width)}

    def decoding_moe(self, weight_format, count, k, width, latent, inner, rank):
        """A whole layer, in a batch where some sequences use the adapters and others do not."""
        config = MoeConfig(width, count, k, inner, 2 * inner, latent, normalize_top_k=True, routing_scale=2.5)
        moe = self._filled(Moe(config), weight_format, rank, masked=True)
        moe.gate.weight = torch.nn.Parameter(self.random(count, width) * width**-0.5, requires_grad=False)
        moe.gate.e_score_correction_bias = torch.nn.Parameter(self.random(count, exact=True) / 9, requires_grad=False)
        context = ForwardContext(self.sequences, self.tokens, cache=KvCache(self.sequences.cu_seqlens.diff(), 0))
        return torch.no_grad()(lambda x: moe(x, context)), {"x": self.random(self.tokens, width)}


def use_exact_casts(monkeypatch):
    """The interpreter's own conversion to FP8 loses the carry when it rounds up."""
    kinds = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2, "fp16": torch.float16, "fp32": torch.float32}

    def convert(values, source, target, rounding):
        converted = torch.tensor(values).view(kinds[source.name]).to(kinds[target.name])
        return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)


def outputs_and_gradients(function, inputs):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    outputs = function(**leaves)
    outputs = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]
    named = {f"output {number}": x for number, x in enumerate(outputs)}
    if not outputs[0].requires_grad:
        return named
    seeded = torch.Generator(outputs[0].device).manual_seed(3)
    upstream = [torch.randn(x.shape, generator=seeded, device=x.device).bfloat16().to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return named | dict(zip(leaves, gradients, strict=True))


def assert_fast_equals_reference(function, inputs, tolerance):
    """The reference runs in float32. Memory that a kernel leaves unwritten is NaN."""
    with forced(fast=False):
        want = outputs_and_gradients(function, {name: x.float() for name, x in inputs.items()})
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills torch.empty with NaN
    try:
        with forced(fast=True):
            got = outputs_and_gradients(function, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    return assert_near(got, want, tolerance)


TRUE_WIDTHS = [
    ("scan", 128, 64, 8, 128, False),
    ("scan", 64, 64, 8, 128, True),
    ("scan", 256, 64, 8, 256, False),
    ("conv", 10240, False),
    ("conv", 6144, True),
    ("norm", 4096, 1, False),
    ("norm", 2688, 1, False),
    ("norm", 8192, 8, True),
    ("residual", 2688),
    ("experts", 512, 22, 1024, 2688, True),
    ("experts", 128, 6, 2688, 1856, False),
    ("experts", 512, 22, 1024, 32, False),  # the sizes of an adapter for each expert
    ("bare_steps", 512, 22, 1024, 2688),
    ("bare_steps", 128, 6, 2688, 1856),
    ("attention", 32, 2, 128, True),
    ("attention", 16, 16, 80, False),
    ("attention", 32, 4, 128, True),
    ("attention", 16, 2, 256, True),
    ("attention", 64, 8, 64, True, None, True),
    ("attention", 64, 8, 64, True, 128, True),
    ("swiglu", 128, 8, 768, False),
    ("swiglu", 32, 4, 2880, True),
    ("rotary", 32, 128, 64, True),
    ("rotary", 16, 256, 32, True),
    ("rotary", 8, 64, 32, False),
    ("gated_norm", 32, 128),
    ("router", 4096, 512),
    ("choice", 512, 22),
    ("relu_squared", 5376),
    ("gated_silu", 14336),
    ("loss", 4096, 128256),
    ("frozen", "bf16", 0, 4096, 18560),
    ("frozen", "bf16", 16, 2688, 1856),
    ("frozen", "fp8", 16, 1856, 2688),
    ("frozen", "nvfp4", 16, 1024, 2688),
    ("frozen", "compressed", 16, 1024, 2688),
    *(("frozen", name, 256, 2688, 1024) for name in ("compressed", "fp8", "nvfp4")),  # few tokens for each expert
    *(("frozen", "mxfp4", count, 2880, 2880) for count in (16, 128)),
    *(("frozen", name, count, 2048, 1536) for name in ("fp8 tiles", "nvfp4 tiles") for count in (16, 256)),
    ("two_micro_batches", "bf16", 0, 2688, 10304),
    ("two_micro_batches", "bf16", 16, 1024, 2688),
    ("two_micro_batches", "bf16", 16, 1856, 2688),
    ("decoding", 128, 64, 8, 128),
]
DECODING_TRUE_WIDTHS = [
    ("decoding_attention", 32, 2, 128),
    ("decoding_attention", 16, 2, 256),
    ("decoding_attention", 64, 8, 64, 128, True),
    ("decoding_linear", 4096, 18560, 32),
    ("decoding_linear", 5376, 4096, 8),
    ("decoding_dora", 4096, 5376, 32, True),
    ("decoding_moe", "bf16", 128, 6, 2688, 0, 1856, 32),
    ("decoding_moe", "nvfp4", 160, 22, 4096, 1024, 2688, 32),
    ("decoding_moe", "fp8", 128, 6, 2688, 0, 1856, 8),
]
FP8_TRUE_WIDTHS = [
    ("frozen", "bf16", 0, 4096, 18560, True),
    ("frozen", "nvfp4", 0, 5376, 4096, True),
    ("frozen", "bf16", 16, 2688, 1856, True),
    ("frozen", "fp8", 16, 1856, 2688, True),
    ("frozen", "nvfp4", 16, 1024, 2688, True),
    ("frozen", "mxfp4", 16, 2880, 2880, True),
    *(("frozen", name, 16, 2048, 1536, True) for name in ("fp8 tiles", "nvfp4 tiles")),
    ("fp8_steps", 512, 22, 2688),
]
