"""Any family that transformers builds, as the registry and the planner see it.

Its shape is estimated from the keys that most configs have, and `train` checks that against the built model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import AliasPath, Field, PositiveInt, ValidationError

from tunewright.config.spec import Spec, WeightFormat
from tunewright.models.registry import ConfigSection, Family, aliased
from tunewright.plan.layout import Layout, ShardingRules
from tunewright.plan.shapes import (
    Activations,
    Block,
    Collective,
    MatrixShape,
    ModelShape,
    VisionBlock,
    attention_matrices,
    expert_exchanges,
    interned,
    sequence_exchanges,
    vision_layer_matrices,
)

if TYPE_CHECKING:
    import torch

    from tunewright.models.base import Model


_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "granite")
_MOE = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "gpt_oss", "glm4_moe", "granitemoe")
FUSED = (*_LIKE_LLAMA, *_MOE, "qwen3_5", "qwen3_5_text")  # families that run packed, on our kernels
TAKES_DROPOUT = (*_LIKE_LLAMA, "phi3")  # each layer is attention and an MLP, whose outputs nothing normalizes
_TIED = ("gemma", "gemma2", "gemma3_text", "smollm3")  # unless the config says otherwise
_KNOWN = (*FUSED, *_TIED, "phi3", "olmo2")
_DELTA_RULE_VALUES = 32  # transformers' linear attention keeps this many for each of a token's values
_DELTA_RULE_KEYS = 128  # the width of a head's keys
_UNFUSED = 1.75  # transformers' own norms and activations keep more than our kernels do
_SCORE_COPIES = 3  # of attention's scores, that exist for a moment beside those that are kept
_SHARING_AN_INPUT = ("k_proj", "v_proj", "up_proj")


class TransformersFamily(Family):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.sharding = _sharding_rules(config)

    def open(self, folder: Path, spec: Spec, device: torch.device) -> Model:
        from tunewright.models.hf.model import TransformersModel  # which imports torch

        return TransformersModel(self, folder, spec, device)

    def shape(self, spec: Spec, stored: WeightFormat, note: Callable[[str], object]) -> ModelShape:
        config = self.config
        text = _text_config(config)
        advice = "`tunewright train` measures the model itself, before any weight loads."
        sizes = _Decoder.read(text, "This model's size cannot be told from config.json.", advice)
        if sizes.model_type not in _KNOWN:
            note(f"The planner does not know the family {sizes.model_type!r}, and takes its layers to be like Llama's.")
        width, head_dim = sizes.width, sizes.head_dim or sizes.width // sizes.heads
        if sizes.block_configs:
            note(
                "Only this model's own code can build it, and that is never run, so it can be planned but not trained."
            )
            layers = [_searched_layer(sizes, head_dim, one) for one in sizes.block_configs]
        else:
            layers = [_decoder_layer(sizes, head_dim, number) for number in range(sizes.layers)]
        table = MatrixShape("weight", sizes.vocab_size, width, adapter="never")
        tied = (text | config).get("tie_word_embeddings", sizes.model_type in _TIED)
        blocks = [Block("embeddings", () if tied else (table,)), *layers, Block("head", (table,), width)]
        if "vision_config" in config:
            note("The vision encoder is taken to be a plain transformer, of base size where the config is silent.")
            blocks += _vision_blocks(_given(config["vision_config"]), width)
        shape = transformer_shape(config, blocks, width, sizes.heads * head_dim, sizes.vocab_size, stored)
        drops = sizes.model_type in TAKES_DROPOUT or sizes.model_type not in _KNOWN
        return replace(shape, can_offload=True, has_hidden_dropout=drops, has_attention_dropout=drops)


def is_fused(config: dict[str, Any]) -> bool:
    """Return whether a model runs on the fast path."""
    text = _text_config(config)
    is_plain = text.get("hidden_act", "silu") == "silu" and not text.get("attention_dropout")
    return config.get("model_type") in FUSED and is_plain and not depends_on_longest(text)


def _sharding_rules(config: dict[str, Any]) -> ShardingRules | None:
    """On the fast path, Llama and its kin have tensor parallelism, and a mixture of experts has expert parallelism."""
    if not (is_fused(config) and (sizes := _decoder_sizes(config))):
        return None
    if config["model_type"] in _LIKE_LLAMA and sizes.inner:
        divided = {"query heads (num_attention_heads)": sizes.heads, "MLP columns (intermediate_size)": sizes.inner}
        return ShardingRules(sizes.layers, divided, degrees=("tp",))
    has_experts = config["model_type"] in _MOE and sizes.experts
    return ShardingRules(sizes.layers, experts=sizes.experts, degrees=("ep",)) if has_experts else None


def _decoder_sizes(config: dict[str, Any]) -> _Decoder | None:
    """Return the language model's sizes, if the config states them under the usual keys."""
    try:
        return _Decoder.model_validate(_text_config(config))
    except ValidationError:
        return None


def depends_on_longest(config: dict[str, Any]) -> bool:
    """Return whether the position encoding changes with a batch's longest example. Each must then run by itself."""
    rope = str([config.get("rope_parameters"), config.get("rope_scaling")])
    return "longrope" in rope or "dynamic" in rope


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderBlock(Block):
    """The planner's view of a whole transformer layer: attention and an MLP or a mixture of experts."""

    width: int
    scratch: int = 0  # values that it keeps for each token, beyond what its matrices account for
    scored_heads: int = 0  # those of its attention, if each keeps a score for every pair of a sequence's tokens

    has_fp8_matmuls = True
    sublayers = 2

    def cache_bytes(self, itemsize: int, length: int) -> int:
        """Gated DeltaNet keeps a state instead of keys and values. An unknown attention is taken to be full-width."""
        sizes = {matrix.name.rpartition(".")[2]: matrix.outputs for matrix in self.matrices}
        if "in_proj_z" in sizes:
            return 4 * _DELTA_RULE_KEYS * sizes["in_proj_z"]
        return itemsize * length * (sizes.get("k_proj", self.width) + sizes.get("v_proj", self.width))

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        whole = sum(
            matrix.top_k * (matrix.outputs + (0 if matrix.name.endswith(_SHARING_AN_INPUT) else matrix.inputs))
            for matrix in self.matrices
        )
        scores = self.scored_heads * longest
        whole = int(_UNFUSED * whole) + self.scratch + scores
        return Activations(whole, self.width, self.width, whole + _SCORE_COPIES * scores)


class FusedBlock(DecoderBlock):
    """A layer on the fast path. Selective recomputation drops only what is inside its MLPs and its experts."""

    selective_share = 0.65
    optional_share = 1

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        def outputs(*ends: str) -> int:
            return sum(one.outputs for one in self.matrices if one.name.endswith(ends) and not one.experts)

        def inputs(*ends: str) -> int:
            return sum(one.inputs for one in self.matrices if one.name.endswith(ends) and not one.experts)

        # Both norms' inputs and outputs, each adapter's low-rank values, and the queries, keys, values and output.
        # Tensor parallelism gathers the norms' outputs. Key heads that it cannot divide are copied for each query head.
        kept = 2 * self.width + layout.tp * (2 * self.width + spec.lora.rank * sum(m.adapted for m in self.matrices))
        copies_keys = any(matrix.tp_heads and matrix.tp_heads % layout.tp for matrix in self.matrices)
        kept += self.scratch + (2 * inputs("o_proj") if copies_keys else outputs("k_proj", "v_proj"))
        kept += 2 * inputs("o_proj")
        kept += 2 * outputs("in_proj_qkv") + 4 * inputs("out_proj")
        inner = 3 * inputs("down_proj")
        gradients = max(inner, 3 * inputs("o_proj"), outputs("in_proj_qkv") + 6 * inputs("out_proj"))
        gradients += 2 * (layout.tp - 1) * self.width
        if not (stacks := [matrix for matrix in self.matrices if matrix.experts]):
            return Activations(kept + inner, kept, self.width, gradients, optional=inner)

        up, down = stacks
        hidden, active, copies = (up.top_k * size for size in (up.outputs, down.inputs, self.width))
        kept += 2 * up.experts + 20 * up.top_k + self.width * bool(inner)
        if layout.ep > 1:  # the experts are then recomputed even if there is room to keep them
            routed, exchanging = self._exchanged_values(spec)
            whole = kept + inner + routed
            return Activations(whole, kept, self.width, max(gradients, exchanging), routed, optional=inner)
        routed = hidden
        if self.trained or (spec.lora.experts == "per_expert" and (up.adapted or down.adapted)):
            routed += active + copies
        else:
            kept += up.adapted * up.outputs + down.adapted * down.inputs
        gradients = max(gradients, max(copies, active) + hidden)
        return Activations(kept + inner + routed, kept, self.width, gradients, routed, optional=inner + routed)

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        top_k = max((matrix.top_k for matrix in self.matrices if matrix.experts), default=0)
        sequence = self.sublayers * sequence_exchanges(self.width, layout)
        return sequence + expert_exchanges(top_k * self.width, layout, skew)

    def _exchanged_values(self, spec: Spec) -> tuple[int, int]:
        """Return what the experts keep for each token under expert parallelism, and the size of their gradients."""
        up, down = (matrix for matrix in self.matrices if matrix.experts)
        hidden, active, copies = (up.top_k * size for size in (up.outputs, down.inputs, self.width))
        gradients = hidden + active + 2 * copies
        if self.trained or spec.lora.experts == "per_expert":
            return hidden + (self.trained or up.adapted) * copies + (self.trained or down.adapted) * active, gradients
        shared = up.adapted * hidden + down.adapted * active  # a shared adapter's terms exist for each routed token
        return hidden + up.adapted * copies + shared, gradients + shared


def transformer_shape(
    config: dict[str, Any], blocks: Sequence[Block], width: int, query_width: int, vocabulary: int, stored: WeightFormat
) -> ModelShape:
    """Put a shape together from blocks that are estimated or measured, and give its layers their activations."""
    fused, sizes, rules = is_fused(config), _decoder_sizes(config), _sharding_rules(config)

    def as_decoder(number: int, block: Block) -> DecoderBlock:
        if sizes and rules and rules.tp_divides:
            keys = sizes.num_key_value_heads or sizes.heads
            split = (replace(m, tp_heads=keys * m.name.endswith(("k_proj", "v_proj"))) for m in block.matrices)
            block = replace(block, matrices=tuple(split))
        scratch, scored_heads = _extra_activations(sizes, number, fused) if sizes else (0, 0)
        attends = not any("in_proj_qkv" in matrix.name for matrix in block.matrices)
        fields, kind = vars(replace(block, query_width=query_width * attends)), FusedBlock if fused else DecoderBlock
        return kind(**fields, width=width, scratch=scratch, scored_heads=scored_heads)

    layers = interned(starmap(as_decoder, enumerate(block for block in blocks if block.role == "layer")))
    last = tuple(block for block in blocks if block.role == "head")
    return ModelShape(
        first=tuple(block for block in blocks if block.role not in ("layer", "head")),
        layers=layers,
        last=last,
        paths=[[f"model.layers.{number}"] for number in range(len(layers))] + [[]] * len(last),
        width=width,
        vocabulary=vocabulary,
        stored=stored,
        sharding=rules,
        fused=fused,
        can_capture=False,
    )


def _extra_activations(sizes: _Decoder, layer: int, fused: bool) -> tuple[int, int]:
    """Return a layer's `scratch` and `scored_heads`, as counted in the tensors that it saves."""
    if sizes.is_linear(layer):
        return 0 if fused else _DELTA_RULE_VALUES * sizes.linear_num_value_heads * sizes.linear_value_head_dim, 0
    if not fused:  # transformers has no fused attention with sinks
        return 0, sizes.heads * (sizes.model_type == "gpt_oss")
    head_dim = sizes.head_dim or sizes.width // sizes.heads
    has_norms = sizes.has_head_norms  # which keep their inputs
    gate = 3 * sizes.heads * bool(sizes.linear_num_value_heads)  # its input, its sigmoid and the gated output
    return head_dim * (gate + has_norms * (sizes.heads + (sizes.num_key_value_heads or sizes.heads))), 0


class _Sizes(ConfigSection):
    """The sizes of a transformer: the language model, or a vision encoder."""

    model_type: str = "unnamed"
    width: PositiveInt = aliased(..., "hidden_size", "n_embd", "d_model")
    layers: PositiveInt = aliased(..., "num_hidden_layers", "n_layer", "num_layers", "depth")
    inner: PositiveInt | None = aliased(None, "intermediate_size", "n_inner", "ffn_dim")


class _SearchedLayer(ConfigSection):
    """A layer of DeciLM (Llama Nemotron Super), in which each half has a size of its own, or is left out."""

    heads_in_group: PositiveInt | None = Field(None, validation_alias=AliasPath("attention", "n_heads_in_group"))
    ffn_mult: float | None = Field(None, ge=0, le=1000, validation_alias=AliasPath("ffn", "ffn_mult"))


class _Decoder(_Sizes):
    vocab_size: PositiveInt
    heads: PositiveInt = aliased(1, "num_attention_heads", "n_head")
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    experts: int = aliased(0, "num_local_experts", "num_experts", "n_routed_experts")
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: int = 0
    n_shared_experts: int = 0
    first_k_dense_replace: int = 0
    mlp_only_layers: tuple[int, ...] = ()
    use_qk_norm: bool = False
    block_configs: tuple[_SearchedLayer, ...] = ()
    layer_types: tuple[str, ...] = ()
    linear_num_key_heads: int = 0
    linear_key_head_dim: int = 0
    linear_num_value_heads: int = 0
    linear_value_head_dim: int = 0
    linear_conv_kernel_dim: int = 4

    @property
    def has_head_norms(self) -> bool:
        return self.use_qk_norm or self.model_type.startswith("qwen3")

    def is_linear(self, layer: int) -> bool:
        """Whether Qwen3.5's gated delta rule takes the place of its attention."""
        return bool(self.linear_num_value_heads) and self.layer_types[layer : layer + 1] == ("linear_attention",)


def _decoder_layer(sizes: _Decoder, head_dim: int, number: int = 0) -> Block:
    width, inner = sizes.width, sizes.inner or 4 * sizes.width

    def mlp(prefix: str, size: int) -> list[MatrixShape]:
        shapes = {"gate_proj": (size, width), "up_proj": (size, width), "down_proj": (width, size)}
        return [MatrixShape(f"{prefix}.{name}", *shape) for name, shape in shapes.items()]

    kv_heads = sizes.num_key_value_heads or sizes.heads
    queries, keys = sizes.heads * head_dim, kv_heads * head_dim
    matrices = attention_matrices(width, sizes.heads, kv_heads, head_dim, "self_attn.")
    small = 2 * width + 2 * head_dim * sizes.has_head_norms  # values outside the matrices, such as the norms'
    if sizes.is_linear(number):
        matrices = _linear_attention(sizes)
        convolution = matrices[0].outputs * sizes.linear_conv_kernel_dim
        small = 2 * width + convolution + 2 * sizes.linear_num_value_heads + sizes.linear_value_head_dim
    elif sizes.linear_num_value_heads:  # beside the queries it makes a gate for the output
        matrices[0] = replace(matrices[0], outputs=2 * queries)
    if sizes.model_type == "phi3":
        matrices[:3] = [MatrixShape("self_attn.qkv_proj", queries + 2 * keys, width)]
        shapes = {"mlp.gate_up_proj": (2 * inner, width), "mlp.down_proj": (width, inner)}
        matrices += [MatrixShape(name, *shape, quantizable=True) for name, shape in shapes.items()]
    elif sizes.experts and number >= sizes.first_k_dense_replace and number not in sizes.mlp_only_layers:
        inner, parent = (
            sizes.moe_intermediate_size or inner,
            "block_sparse_moe" if sizes.model_type == "granitemoe" else "mlp",
        )
        shapes = {f"{parent}.experts.gate_up_proj": (2 * inner, width), f"{parent}.experts.down_proj": (width, inner)}
        stack = partial(
            MatrixShape, experts=sizes.experts, top_k=sizes.num_experts_per_tok, quantizable=True, adapter="if_named"
        )
        matrices += [stack(name, outputs, inputs) for name, (outputs, inputs) in shapes.items()]
        matrices += [MatrixShape(f"{parent}.gate", sizes.experts, width, adapter="never")]
        if sizes.shared_expert_intermediate_size:
            matrices += mlp("mlp.shared_expert", sizes.shared_expert_intermediate_size)
            small += width  # its gate
        elif sizes.n_shared_experts:
            matrices += mlp("mlp.shared_experts", sizes.n_shared_experts * inner)
        biases = sizes.experts * (2 * inner + width) * (sizes.model_type == "gpt_oss")
        return Block("layer", tuple(matrices), small + biases)
    else:
        matrices += [replace(matrix, quantizable=not sizes.experts) for matrix in mlp("mlp", inner)]
    return Block("layer", tuple(matrices), small)


def _linear_attention(sizes: _Decoder) -> list[MatrixShape]:
    heads, keys = sizes.linear_num_value_heads, sizes.linear_num_key_heads * sizes.linear_key_head_dim
    values = heads * sizes.linear_value_head_dim
    outputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    inward = [MatrixShape(f"linear_attn.in_proj_{name}", size, sizes.width) for name, size in outputs.items()]
    return [*inward, MatrixShape("linear_attn.out_proj", sizes.width, values)]


def _searched_layer(sizes: _Decoder, head_dim: int, own: _SearchedLayer) -> Block:
    inner = 256 * math.ceil(2 * (own.ffn_mult or 0) * sizes.width / 3 / 256)
    sizes = sizes.model_copy(update={"inner": inner, "num_key_value_heads": sizes.heads // (own.heads_in_group or 1)})
    halves = tuple(name for name, size in (("self_attn", own.heads_in_group), ("mlp", inner)) if size)
    matrices = _decoder_layer(sizes, head_dim).matrices
    return Block("layer", tuple(one for one in matrices if one.name.startswith(halves)), len(halves) * sizes.width)


def _vision_blocks(config: dict[str, Any], language_width: int) -> list[Block]:
    sizes = _Sizes.read({"d_model": 768, "depth": 12} | config, "config.json has a bad vision_config.")
    encoder = VisionBlock("tower", vision_layer_matrices(sizes.width, sizes.inner or 4 * sizes.width) * sizes.layers)
    return [encoder, VisionBlock("projector", (MatrixShape("linear", language_width, 4 * sizes.width),))]


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return _given(config.get("text_config") or config)


def _given(section: object) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None} if isinstance(section, dict) else {}
