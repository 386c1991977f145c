"""Inputs for each kernel, shared by the tests on Triton's interpreter, on a GPU, and of compiling."""

import torch

from tunewright.kernels.activation import relu_squared
from tunewright.kernels.attention import attend
from tunewright.kernels.choice import forced
from tunewright.kernels.conv import causal_conv
from tunewright.kernels.documents import Documents
from tunewright.kernels.experts import activate, combine, dispatch, grouped_product, router_logits, sort_by_expert
from tunewright.kernels.norm import rms_norm
from tunewright.kernels.scan import scan

from support.oracle import assert_near


class Cases:
    """Each method returns a function and its inputs."""

    def __init__(self, lengths, dtype, device):
        self.documents, self.tokens = Documents(lengths, torch.device(device)), sum(lengths)
        self.dtype, self.device = dtype, device

    def random(self, *shape, exact=False):
        return torch.randn(shape, device=self.device).to(torch.float32 if exact else self.dtype)

    def scan(self, heads, width, groups, size, state):
        def function(xbc, dt, a, d, state=None):  # x, b and c are slices of one tensor, as in the model
            x, b, c = xbc.split([heads * width, groups * size, groups * size], dim=1)
            x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (groups, -1)), c.unflatten(1, (groups, -1))
            return scan(x, dt, a, b, c, d, self.documents, state)

        inputs = {
            "xbc": self.random(self.tokens, heads * width + 2 * groups * size),
            "dt": (1.5 * self.random(self.tokens, heads, exact=True) - 4).exp(),
            "a": -(1.5 * self.random(heads, exact=True)).exp(),
            "d": self.random(heads, exact=True),
        }
        incoming = {"state": self.random(len(self.documents), heads, width, size, exact=True)} if state else {}
        return function, inputs | incoming

    def conv(self, channels, state, bias=True):
        def function(wide, weight, bias=None, state=None):
            return causal_conv(wide[:, 16:], weight, bias, self.documents, state)

        inputs = {"wide": self.random(self.tokens, 16 + channels), "weight": self.random(channels, 4)}
        inputs |= {"bias": self.random(channels)} if bias else {}
        return function, inputs | ({"state": self.random(len(self.documents), 3, channels)} if state else {})

    def norm(self, channels, groups, gated):
        def function(x, weight, wide=None):
            return rms_norm(x, weight, 1e-5, None if wide is None else wide[:, :channels], groups)

        inputs = {"x": self.random(self.tokens, channels), "weight": self.random(channels)}
        return function, inputs | ({"wide": self.random(self.tokens, channels + 16)} if gated else {})

    def experts(self, count, k, width, inner, shift):
        scores = self.random(self.tokens, count, exact=True)
        scores[:, [0, count // 2, -1]] = -100  # these get no token
        routing = sort_by_expert(scores.topk(k)[1], count)

        def function(x, weights, up, down, shift=None):
            hidden = grouped_product(dispatch(x, routing), up.mT, routing.ends)
            active, total = activate(hidden, weights, shift, routing)
            return combine(grouped_product(active, down.mT, routing.ends), routing), total

        inputs = {
            "x": self.random(self.tokens, width),
            "weights": self.random(self.tokens, k, exact=True).sigmoid(),
            "up": self.random(count, inner, width) * width**-0.5,
            "down": self.random(count, width, inner) * inner**-0.5,
        }
        return function, inputs | ({"shift": self.random(self.tokens, inner)} if shift else {})

    def attention(self, heads, key_heads, width, causal):
        inputs = {name: self.random(self.tokens, heads if name == "q" else key_heads, width) for name in "qkv"}
        return lambda q, k, v: attend(q, k, v, self.documents, causal=causal), inputs

    def router(self, width, count):
        return router_logits, {"x": self.random(self.tokens, width), "weight": self.random(count, width)}

    def relu_squared(self, width):
        return relu_squared, {"x": self.random(self.tokens, width)}


def outputs_and_gradients(function, inputs):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    outputs = function(**leaves)
    outputs = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]
    seeded = torch.Generator(outputs[0].device).manual_seed(3)
    upstream = [torch.randn(x.shape, generator=seeded, device=x.device).bfloat16().to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return {f"output {number}": x for number, x in enumerate(outputs)} | dict(zip(leaves, gradients, strict=True))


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
    ("experts", 512, 22, 1024, 2688, True),
    ("experts", 128, 6, 2688, 1856, False),
    ("experts", 512, 22, 1024, 32, False),  # the sizes of an adapter for each expert
    ("attention", 32, 2, 128, True),
    ("attention", 16, 16, 80, False),
    ("router", 4096, 512),
    ("relu_squared", 5376),
]
