"""A model's shape from its `config.json`: exact for Nemotron-H, and read from the usual keys for other families."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt, ValidationError

from tunewright.config.architecture import Architecture, Language, LayerKind, Tower, read_architecture
from tunewright.config.hub import read_json
from tunewright.config.spec import Spec, WeightFormat
from tunewright.errors import ModelError
from tunewright.plan.shapes import Block, Matrix, Shape, as_trained, interned

FUSED = ("llama", "mistral", "qwen2", "qwen3", "granite")  # families that run on our kernels
_KNOWN = (
    *FUSED,
    "phi3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "smollm3",
    "olmo2",
    "gpt_oss",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
_DELTA_RULE = 32  # transformers' linear attention keeps this many values for each of a token's own, mostly in float32
_TIED = ("gemma", "gemma2", "gemma3_text", "smollm3")  # unless the config says otherwise


def read_shape(file: Path, spec: Spec, note: Callable[[str], object]) -> Shape:
    config = read_json(file)
    stored, architecture = _stored_as(config, file.parent), read_architecture(config)
    return nemotron(architecture, spec, stored) if architecture else _other(config, spec, stored, note)


def is_fused(config: dict[str, Any]) -> bool:
    sliding = config.get("sliding_window") and config.get("use_sliding_window", True)
    return config.get("model_type") in FUSED and not sliding


def nemotron(architecture: Architecture, spec: Spec, stored: WeightFormat) -> Shape:
    config, tower = architecture.language, architecture.tower
    width, prefix = config.hidden_size, "language_model." if tower else ""
    depth = spec.train.mtp_depth if config.mtp_layers and spec.train.mtp_weight != 0 else 0
    table = Matrix("weight", config.vocab_size, width, adapter="never")

    def layers(kinds: tuple[LayerKind, ...], uses: int, *stems: str) -> tuple[Block, ...]:
        return interned(
            as_trained(
                replace(_layer(config, kind), uses=uses), spec, *(f"{prefix}{s}.layers.{n}.mixer" for s in stems)
            )
            for n, kind in enumerate(kinds)
        )

    first = [Block("embeddings", (table,)), *(_vision(architecture, tower) if tower else ())]
    last = [as_trained(Block("head", (table,), small=width, uses=1 + depth), spec)]
    if depth:
        joining = Block("mtp_input", (Matrix("eh_proj", width, 2 * width, adapter="never"),), 3 * width, uses=depth)
        last += [as_trained(joining, spec), *layers(config.mtp_layers, depth, "mtp")]
    return Shape(
        first=tuple(as_trained(block, spec) for block in first),
        layers=layers(config.layers, 1, "backbone", "model"),
        last=tuple(last),
        width=width,
        vocabulary=config.vocab_size,
        query_width=config.num_attention_heads * config.head_dim,
        chosen_experts=config.num_experts_per_tok,
        stored=stored,
        architecture=architecture,
    )


def _layer(config: Language, kind: LayerKind) -> Block:
    width = config.hidden_size
    if kind == "mamba":
        inner, heads = config.mamba_width, config.mamba_num_heads
        projections = (
            Matrix("in_proj", inner + config.conv_width + heads, width, tp="outputs"),
            Matrix("out_proj", width, inner, tp="inputs"),
        )
        conv = config.conv_width * (config.conv_kernel + config.use_conv_bias)
        return Block(kind, projections, width + inner + conv + 3 * heads)
    if kind == "attention":
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        return Block(kind, _attention(width, queries, keys), width)
    if kind == "mlp":
        up = Matrix("up_proj", config.intermediate_size, width, tp="outputs", quantizable=True)
        down = Matrix("down_proj", width, config.intermediate_size, tp="inputs", quantizable=True)
        return Block(kind, (up, down), width)
    count, inner, latent = config.n_routed_experts, config.moe_intermediate_size, config.expert_width
    matrices = [
        Matrix("gate", count, width, adapter="never"),
        Matrix("experts.up_proj", inner, latent, count, quantizable=True),
        Matrix("experts.down_proj", latent, inner, count, quantizable=True),
        Matrix("shared_experts.up_proj", config.moe_shared_expert_intermediate_size, width),
        Matrix("shared_experts.down_proj", width, config.moe_shared_expert_intermediate_size),
    ]
    if config.moe_latent_size:
        matrices.append(Matrix("fc1_latent_proj", latent, width, adapter="if_named"))
        matrices.append(Matrix("fc2_latent_proj", width, latent, adapter="if_named"))
    return Block(kind, tuple(matrices), width, constants=count)


def _attention(width: int, queries: int, keys: int, prefix: str = "") -> tuple[Matrix, ...]:
    return (
        Matrix(f"{prefix}q_proj", queries, width, tp="outputs"),
        Matrix(f"{prefix}k_proj", keys, width, tp="kv_heads"),
        Matrix(f"{prefix}v_proj", keys, width, tp="kv_heads"),
        Matrix(f"{prefix}o_proj", width, queries, tp="inputs"),
    )


def _vision(architecture: Architecture, tower: Tower) -> tuple[Block, Block]:
    width, inner, layers = tower.hidden_size, int(tower.hidden_size * tower.mlp_ratio), tower.num_hidden_layers
    embedder = Matrix("embedder", width, 3 * tower.patch_size**2, adapter="never")
    positions = (tower.max_img_size // tower.patch_size) ** 2 + tower.num_cls_tokens + tower.num_registers
    small = positions * width + layers * ((6 + 3 * tower.qkv_bias) * width + inner)
    language, hidden = architecture.language, architecture.projector_hidden_size
    linears = Matrix("linear_1", hidden, 4 * width), Matrix("linear_2", language.hidden_size, hidden)
    return (
        Block("tower", (embedder, *_tower_layer(width, inner) * layers), small),
        Block("projector", linears, (6 if language.mtp_layers else 4) * width),
    )


def _tower_layer(width: int, inner: int) -> tuple[Matrix, ...]:
    sizes = {"qkv": (3 * width, width), "proj": (width, width), "fc1": (inner, width), "fc2": (width, inner)}
    return tuple(Matrix(name, *size) for name, size in sizes.items())


def _spelled(default: Any, *names: str) -> Any:
    return Field(default=default, validation_alias=AliasChoices(*names))


class _Sizes(BaseModel):
    """Of a transformer: the language model, or a vision tower."""

    model_type: str = "unnamed"
    width: PositiveInt = _spelled(..., "hidden_size", "n_embd", "d_model")
    layers: PositiveInt = _spelled(..., "num_hidden_layers", "n_layer", "num_layers", "depth")
    inner: PositiveInt | None = _spelled(None, "intermediate_size", "n_inner", "ffn_dim")


class _Searched(BaseModel):
    """A layer of DeciLM (Llama Nemotron Super), in which each half has a size of its own, or is left out."""

    heads_in_group: PositiveInt | None = Field(None, validation_alias=AliasPath("attention", "n_heads_in_group"))
    ffn_mult: float | None = Field(None, ge=0, le=1000, validation_alias=AliasPath("ffn", "ffn_mult"))


class _Decoder(_Sizes):
    vocab_size: PositiveInt
    heads: PositiveInt = _spelled(1, "num_attention_heads", "n_head")
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    experts: int = _spelled(0, "num_local_experts", "num_experts", "n_routed_experts")
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: int = 0
    block_configs: list[_Searched] = []
    layer_types: list[str] = []
    linear_num_key_heads: int = 0
    linear_key_head_dim: int = 0
    linear_num_value_heads: int = 0
    linear_value_head_dim: int = 0

    def is_linear(self, layer: int) -> bool:
        """Whether Qwen3.5's gated delta rule takes the place of its attention."""
        return bool(self.linear_num_value_heads) and self.layer_types[layer : layer + 1] == ["linear_attention"]


def with_scratch(layers: Iterable[Block], config: dict[str, Any]) -> Iterator[Block]:
    """With what transformers' code for the family keeps beyond the usual, as counted in its saved tensors."""
    try:
        sizes = _Decoder.model_validate(_given(config.get("text_config") or config))
    except ValidationError:
        yield from layers
        return
    for number, layer in enumerate(layers):
        if sizes.is_linear(number):
            yield replace(layer, scratch=_DELTA_RULE * sizes.linear_num_value_heads * sizes.linear_value_head_dim)
        elif sizes.model_type == "gpt_oss":  # its experts clamp their values, and its attention has no fused kernel
            yield replace(layer, scratch=2 * sizes.num_experts_per_tok * (sizes.inner or 0), scored_heads=sizes.heads)
        else:
            yield layer


def _other(config: dict[str, Any], spec: Spec, stored: WeightFormat, note: Callable[[str], object]) -> Shape:
    text, vision = _given(config.get("text_config") or config), _given(config.get("vision_config"))
    try:
        sizes = _Decoder.model_validate(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(
            f"This model's size cannot be told from config.json. {problem['loc'][0]}: {problem['msg']}. "
            "`tunewright train` measures the model itself, before any weight loads."
        ) from None
    if sizes.model_type not in _KNOWN:
        note(f"The planner does not know the family {sizes.model_type!r}, and takes its layers to be like Llama's.")
    width, head_dim = sizes.width, sizes.head_dim or sizes.width // sizes.heads
    # transformers loads a 16-bit checkpoint whole, so packing it afterwards does not lower the peak.
    quantizable = stored != "bf16" or spec.model.init == "random"
    layers = [_searched_layer(sizes, head_dim, quantizable, one) for one in sizes.block_configs]
    if layers:
        note("Only this model's own code can build it, and that is never run, so it can be planned but not trained.")
    layers = layers or [_decoder_layer(sizes, head_dim, quantizable, sizes.is_linear(n)) for n in range(sizes.layers)]
    layers = list(with_scratch(layers, config))
    table = Matrix("weight", sizes.vocab_size, width, adapter="never")
    tied = (text | config).get("tie_word_embeddings", sizes.model_type in _TIED)
    first = [Block("embeddings", () if tied else (table,))]
    if "vision_config" in config:
        note("The vision tower is taken to be a plain transformer, and a base-size one where the config is silent.")
        first += _other_vision(vision, width)
    return Shape(
        first=tuple(as_trained(block, spec) for block in first),
        layers=interned(as_trained(layer, spec, f"model.layers.{number}") for number, layer in enumerate(layers)),
        last=(as_trained(Block("head", (table,), width), spec),),
        width=width,
        vocabulary=sizes.vocab_size,
        query_width=sizes.heads * head_dim,
        chosen_experts=sizes.num_experts_per_tok,
        stored=stored,
        fused=is_fused(config),
    )


def _decoder_layer(sizes: _Decoder, head_dim: int, quantizable: bool, linear: bool = False) -> Block:
    width, inner = sizes.width, sizes.inner or 4 * sizes.width

    def mlp(prefix: str, size: int) -> list[Matrix]:
        shapes = {"gate_proj": (size, width), "up_proj": (size, width), "down_proj": (width, size)}
        return [Matrix(f"{prefix}.{name}", *shape) for name, shape in shapes.items()]

    queries, keys = sizes.heads * head_dim, (sizes.num_key_value_heads or sizes.heads) * head_dim
    matrices = list(_attention(width, queries, keys, "self_attn."))
    if linear:
        matrices = _linear_attention(sizes)
    elif sizes.linear_num_value_heads:  # beside the queries it makes a gate for the output
        matrices[0] = replace(matrices[0], outputs=2 * queries)
    if sizes.model_type == "phi3":
        matrices[:3] = [Matrix("self_attn.qkv_proj", queries + 2 * keys, width)]
        matrices += [Matrix("mlp.gate_up_proj", 2 * inner, width), Matrix("mlp.down_proj", width, inner)]
    elif sizes.experts:
        stacks = mlp("mlp.experts", sizes.moe_intermediate_size or inner)
        matrices += [replace(matrix, experts=sizes.experts, adapter="never") for matrix in stacks]
        matrices += [Matrix("mlp.gate", sizes.experts, width, adapter="never")]
        if sizes.shared_expert_intermediate_size:
            matrices += mlp("mlp.shared_expert", sizes.shared_expert_intermediate_size)
    else:
        matrices += [replace(matrix, quantizable=quantizable) for matrix in mlp("mlp", inner)]
    return Block("decoder", tuple(matrices), 2 * width)


def _linear_attention(sizes: _Decoder) -> list[Matrix]:
    heads, keys = sizes.linear_num_value_heads, sizes.linear_num_key_heads * sizes.linear_key_head_dim
    values = heads * sizes.linear_value_head_dim
    outputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    inward = [Matrix(f"linear_attn.in_proj_{name}", size, sizes.width) for name, size in outputs.items()]
    return [*inward, Matrix("linear_attn.out_proj", sizes.width, values)]


def _searched_layer(sizes: _Decoder, head_dim: int, quantizable: bool, own: _Searched) -> Block:
    inner = 256 * math.ceil(2 * (own.ffn_mult or 0) * sizes.width / 3 / 256)
    sizes = sizes.model_copy(update={"inner": inner, "num_key_value_heads": sizes.heads // (own.heads_in_group or 1)})
    halves = tuple(name for name, size in (("self_attn", own.heads_in_group), ("mlp", inner)) if size)
    matrices = _decoder_layer(sizes, head_dim, quantizable).matrices
    return Block("decoder", tuple(one for one in matrices if one.name.startswith(halves)), len(halves) * sizes.width)


def _other_vision(config: dict[str, Any], language_width: int) -> list[Block]:
    try:
        sizes = _Sizes.model_validate({"d_model": 768, "depth": 12} | config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(f"config.json has a bad vision_config. {problem['loc'][0]}: {problem['msg']}.") from None
    tower = Block("tower", _tower_layer(sizes.width, sizes.inner or 4 * sizes.width) * sizes.layers)
    return [tower, Block("projector", (Matrix("linear", language_width, 4 * sizes.width),))]


def _given(section: object) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None} if isinstance(section, dict) else {}


def _stored_as(config: dict[str, Any], folder: Path) -> WeightFormat:
    """What ModelOpt says that it wrote."""
    side = folder / "hf_quant_config.json"
    stated = str(read_json(side) if side.exists() else config.get("quantization_config")).upper()
    return "nvfp4" if "NVFP4" in stated else "fp8" if "FP8" in stated else "bf16"
