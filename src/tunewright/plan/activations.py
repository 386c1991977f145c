"""What training keeps for each token, in values of the compute dtype, and what generation keeps for each row."""

import math
from dataclasses import dataclass
from typing import Literal

from tunewright.config.architecture import Architecture, Language, LayerKind
from tunewright.config.spec import Recompute, Spec
from tunewright.plan.layout import Layout
from tunewright.plan.shapes import Block, Shape

PATCHES_PER_TOKEN = 4
EXPERT_TOKENS = 32768  # with recomputation, experts that learn take a longer pack in pieces of this size
STREAMS = 8  # copies of the residual stream, and of its gradient, that exist outside the layers
_MTP_DEPTH = 2
_UNFUSED = 1.75  # transformers' own norms and activations keep more than our kernels do
_SCORE_COPIES = 3  # of attention's scores, that exist for a moment beside those that are kept
_SHARING_AN_INPUT = ("k_proj", "v_proj", "up_proj")

Experts = Literal["none", "shared", "own"]  # what learns in routed experts: nothing, one adapter, or a matrix for each


@dataclass(frozen=True)
class Values:
    """Of one block, for each token that a rank holds in the residual stream."""

    whole: int  # kept for backward without recomputation
    selective: int
    input: int  # all that full recomputation keeps
    gradients: int  # that exist beside `whole` during the block's backward pass
    rows: int = 0  # of `whole`, what grows with the rows routed to this rank
    optional: int = 0  # what selective recomputation keeps if there is memory to spare

    def kept(self, mode: Recompute) -> int:
        return {"none": self.whole, "selective": self.selective, "full": self.input}[mode]

    def working(self, mode: Recompute) -> int:
        return self.whole - self.kept(mode) + self.gradients


def block_values(block: Block, shape: Shape, spec: Spec, layout: Layout, longest: int = 0) -> Values:
    if block.kind == "decoder":
        return _decoder_values(block, shape, longest)
    if block.kind in ("tower", "projector") and block.learns:  # as if every token were part of an image
        whole = sum(matrix.outputs + matrix.inputs for matrix in block.matrices)
        if block.kind == "projector":
            return Values(whole, whole, whole, 0)
        inputs = PATCHES_PER_TOKEN * whole // 16  # a layer's input is a sixteenth of what it keeps
        return Values(inputs + PATCHES_PER_TOKEN * whole, inputs, inputs, 0)
    if block.kind == "mtp_input":
        kept = (5 if block.trained else 2) * shape.width
        return Values(kept, kept, kept, 0)
    if block.kind == "mamba" or block.kind == "attention" or block.kind == "mlp" or block.kind == "moe":
        assert shape.language
        adapted = any(matrix.experts and matrix.adapted for matrix in block.matrices)
        own = block.trained or (adapted and spec.lora.experts == "per_expert")
        return _layer_values(shape.language, block.kind, layout, "own" if own else "shared" if adapted else "none")
    return Values(0, 0, 0, 0)


def _layer_values(config: Language, kind: LayerKind, layout: Layout, experts: Experts) -> Values:
    """Under tp, a rank works on tp times its tokens at 1/tp of the width, so only the gathered input grows."""
    width = config.hidden_size
    inputs = (1 + layout.tp) * width
    if kind == "mamba":
        mamba = config.mamba_width
        chunk_states = mamba * config.ssm_state_size // 56  # one for each 64 tokens, and for each document's remainder
        joined = mamba + config.conv_width if layout.cp > 1 else 0  # with what earlier ranks hand on
        whole = inputs + 3 * mamba + 2 * config.conv_width + chunk_states + joined
        gradients = mamba + config.conv_width + chunk_states + joined  # in the scan, less the norm's freed values
        projected = layout.tp * width + mamba + config.conv_width + config.mamba_num_heads
        return Values(whole, width, width, gradients, optional=projected)
    if kind == "moe":
        return _moe_values(config, layout.ep > 1, experts)
    if kind == "attention":
        ranks = layout.tp * layout.cp
        queries = math.ceil(config.num_attention_heads / ranks) * ranks * config.head_dim
        copied = inputs + (5 if layout.cp > 1 else 4) * queries  # the output exists on both sides of the exchange
        shared = inputs + 2 * queries + 2 * config.num_key_value_heads * config.head_dim
        whole = copied if layout.cp > 1 or config.num_key_value_heads % layout.tp else shared  # keys for each head?
        return Values(whole, whole, width, copied)
    whole = inputs + config.intermediate_size
    return Values(whole, whole, width, whole)


def _moe_values(config: Language, exchanged: bool, experts: Experts) -> Values:
    """A row is one token at one of its experts."""
    width, k, inner = config.hidden_size, config.num_experts_per_tok, config.moe_intermediate_size
    routing = 2 * config.n_routed_experts + 20 * k
    dense = 2 * width + config.moe_shared_expert_intermediate_size + config.expert_width + routing
    hidden, latent = k * inner, k * config.expert_width
    rows, gradients = hidden, 2 * hidden + (2 if exchanged else 1) * latent
    if experts == "own":  # both products keep their inputs, and the second's makes way for a gradient
        rows, gradients = rows + hidden + latent, gradients - (0 if exchanged else hidden)
    elif experts == "shared" and exchanged:  # the adapter's shift and total, for each row
        rows, gradients = rows + 2 * hidden + latent, gradients + 2 * hidden
    elif experts == "shared":  # and for each token
        dense += 2 * inner
    return Values(dense + rows, dense, width, gradients, rows)


def _decoder_values(block: Block, shape: Shape, longest: int) -> Values:
    whole = sum(
        (matrix.outputs + (0 if matrix.name.endswith(_SHARING_AN_INPUT) else matrix.inputs))
        * (shape.chosen_experts if matrix.experts else 1)
        for matrix in block.matrices
    )
    scores = block.scored_heads * longest
    whole = (whole if shape.fused else int(_UNFUSED * whole)) + block.scratch + scores
    return Values(whole, shape.width, shape.width, whole + _SCORE_COPIES * scores)


def token_budget(architecture: Architecture, mtp: bool, tower_trained: bool) -> dict[Recompute, int]:
    """What LoRA on one process allows for Nemotron-H: what all layers keep, and all of the largest once more."""
    config = architecture.language
    kinds = [*config.layers, *(config.mtp_layers * _MTP_DEPTH if mtp else ())]
    layers = [_layer_values(config, kind, Layout(), "shared") for kind in kinds]
    working = max(layer.whole + layer.gradients for layer in layers) + STREAMS * config.hidden_size
    if architecture.tower and tower_trained:
        inputs = PATCHES_PER_TOKEN * architecture.tower.hidden_size * architecture.tower.num_hidden_layers
        layers.append(Values(17 * inputs, inputs, inputs, 0))
    modes: tuple[Recompute, ...] = ("none", "selective", "full")
    return {mode: working + sum(layer.kept(mode) for layer in layers) for mode in modes}


def decoder_budget(sides: int, layers: int, width: int, fused: bool) -> dict[Recompute, int]:
    """The same for another family, whose linear layers have `sides` inputs and outputs in all."""
    recomputed = layers * width + 4 * sides // layers
    return {"none": int(sides * (1.1 if fused else 1.5)), "selective": recomputed, "full": recomputed}


def cache_bytes(config: Language, itemsize: int, length: int) -> int:
    """One more layer of each kind than the model has, since dropping rows copies them a layer at a time."""
    mamba = 4 * config.mamba_width * config.ssm_state_size + itemsize * config.conv_kernel * config.conv_width
    attention = 2 * itemsize * length * config.num_key_value_heads * config.head_dim
    return (config.layers.count("mamba") + 1) * mamba + (config.layers.count("attention") + 1) * attention
