"""Inputs for the gated delta rule, shared by the tests on Triton's interpreter, on a GPU, and of compiling."""

import torch

from tunewright.kernels.delta_rule import gated_delta_rule
from tunewright.kernels.mamba import split_columns
from tunewright.kernels.sequences import SequenceBoundaries


def delta_rule_case(
    lengths, key_heads, value_heads, key_width, value_width, dtype=torch.float32, device="cpu", rule=gated_delta_rule,
    parents=(),
):  # fmt: skip
    """Return a function and its inputs. Some heads forget within a few tokens, and others remember many chunks."""
    sequences, tokens = SequenceBoundaries(lengths, torch.device(device), parents), sum(lengths)
    shapes = {"q": (key_heads, key_width), "k": (key_heads, key_width), "v": (value_heads, value_width)}

    def function(q, k, v, log_decay, beta):  # q, k and v are slices of one tensor, as in the model
        return rule(*split_columns(torch.cat([q, k, v], dim=1), *shapes.values()), log_decay, beta, sequences)

    def random(columns):
        return torch.randn(tokens, columns, device=device)

    inputs = {name: (random(heads * width) + 0.5).to(dtype) for name, (heads, width) in shapes.items()}
    inputs["log_decay"] = -(random(value_heads) + torch.linspace(-7, 1, value_heads, device=device)).exp()
    return function, inputs | {"beta": random(value_heads).sigmoid().to(dtype)}
