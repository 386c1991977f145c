"""BF16 matrices that are hard to compress without loss, shared by the tests on a CPU and on a GPU."""

import random

import torch

from tunewright.kernels.quantization import compress, decompress

_SPECIAL = [0.0, -0.0, 1e-40, -9.2e-41, 1.2e-38, 3.38e38, -3.38e38, float("inf"), float("-inf"), float("nan")]


def _any_bits(x):
    return torch.randint(-(2**15), 2**15, x.shape, dtype=torch.int16).view(torch.bfloat16)


def _some(x, share, others):
    return torch.where(torch.rand(x.shape) < share, others, x.bfloat16())


KINDS = {
    "normal": lambda x: 0.02 * x,
    "zeros": lambda x: 0 * x,
    "half zeros": lambda x: x * (torch.rand(x.shape) < 0.5),
    "subnormal": lambda x: 1e-39 * x,
    "overflowing": lambda x: 2e38 * x,
    "special": lambda x: _some(x, 0.1, torch.tensor(_SPECIAL).bfloat16()[torch.randint(len(_SPECIAL), x.shape)]),
    "outliers": lambda x: _some(0.02 * x, 0.001, (1e6 * x).bfloat16()),
    "wide range": lambda x: x * 10 ** (15 * torch.randn(x.shape)),
    "uneven rows": lambda x: x * torch.randn(*x.shape[:-1], 1).exp(),
    "any bits": _any_bits,
}


def same_bits(a, b):
    return a.dtype == b.dtype == torch.bfloat16 and torch.equal(a.view(torch.int16), b.view(torch.int16))


def assert_round_trips(kind, device, count):
    rng = random.Random(kind)
    torch.manual_seed(rng.randrange(2**32))
    shapes = [(1, 1), (64, 64), (3, 17, 241), (2, 40, 256)]
    shapes += [
        (*[rng.randint(1, 4)] * rng.randint(0, 1), rng.randint(1, 90), rng.randint(1, 200)) for _ in range(count)
    ]
    for shape in shapes:
        matrix = KINDS[kind](torch.randn(shape)).bfloat16().to(device)
        assert same_bits(decompress(compress(matrix)), matrix), shape
