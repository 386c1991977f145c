"""Layers of trained experts, for the tests of what their backward pass keeps."""

import torch

from tunewright.kernels.experts import sort_by_expert
from tunewright.models.common.moe import Experts
from tunewright.weights.matrix import DenseMatrix

EXPERTS, TOP_K = 5, 3


def trained_experts(count, tokens, width, inner, matmul, dtype, device):
    """Some layers, an input, and its routing weights and choices."""
    layers = [Experts(EXPERTS, width, inner) for _ in range(count)]
    for stack in (stack for layer in layers for stack in (layer.up_proj, layer.down_proj)):
        stack.weight = DenseMatrix(torch.randn(stack.weight.shape, device=device) / stack.inputs**0.5).requires_grad_()
        stack.weight.matmul = matmul
    x = torch.randn(tokens, width, dtype=dtype, device=device, requires_grad=True)
    weights, chosen = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    return layers, x, weights.requires_grad_(), chosen


def values_and_gradients(layers, x, weights, chosen):
    y, routing = x, sort_by_expert(chosen, EXPERTS)
    for layer in layers:
        y = y + layer.routed(y, weights, routing).tanh()
    leaves = [x, weights, *(parameter for layer in layers for parameter in layer.parameters())]
    return y.detach(), *torch.autograd.grad(y.float().square().sum(), leaves)
