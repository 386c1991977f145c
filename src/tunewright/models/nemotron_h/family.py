"""Nemotron-H as the registry and the planner see it: its shape, its memory and its rules for sharding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tunewright.config.spec import DataSpec, Spec, WeightFormat
from tunewright.models.nemotron_h.config import LanguageConfig, LayerKind, NemotronHConfig, VisionConfig
from tunewright.models.registry import Family
from tunewright.plan.layout import Layout, ShardingRules
from tunewright.plan.shapes import (
    RECENT_TOKENS,
    Activations,
    AttentionBlock,
    Block,
    Collective,
    MatrixShape,
    MlpBlock,
    ModelShape,
    MoeBlock,
    TensorParallelBlock,
    VisionBlock,
    vision_layer_matrices,
)

if TYPE_CHECKING:
    import torch

    from tunewright.data.encoder import Vision
    from tunewright.models.base import Model


class NemotronHFamily(Family):
    context_length = None  # there is no positional encoding, and so no limit
    uses_auto_processor = False
    peft_takes_pattern = True
    reasoning_parser = "nemotron_v3"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        nested = config if "vision_config" in config else {"llm_config": config}
        self.architecture = NemotronHConfig.read(nested, "config.json is not a Nemotron-H that Tunewright can build.")
        self.sharding = _sharding_rules(self.architecture.language)

    def open(self, folder: Path, spec: Spec, device: torch.device) -> Model:
        from tunewright.models.nemotron_h.model import NemotronH  # which imports torch

        return NemotronH(self).open_weights(folder, spec, device)

    def load_vision(self, folder: Path, tokenizer: Any, data: DataSpec) -> Vision | None:
        from tunewright.models.nemotron_h.vision import NemotronVision

        config = self.architecture.vision
        return NemotronVision(folder, config, tokenizer, data) if config else None

    def shape(self, spec: Spec, stored: WeightFormat, note: Callable[[str], object]) -> ModelShape:
        config, vision = self.architecture.language, self.architecture.vision
        width, prefix = config.hidden_size, "language_model." if vision else ""
        depth = spec.train.mtp_depth if config.mtp_layers and spec.train.mtp_weight != 0 else 0
        table = MatrixShape("weight", config.vocab_size, width, adapter="never")
        blocks = {kind: _layer_block(config, kind) for kind in {*config.layers, *config.mtp_layers}}

        last = [Block("head", (table,), small=width, uses=1 + depth)]
        stems = f"{prefix}backbone.layers", f"{prefix}model.layers"
        paths = [[f"{stem}.{number}.mixer" for stem in stems] for number in range(len(config.layers))] + [[]]
        if depth:
            joining = MatrixShape("eh_proj", width, 2 * width, adapter="never")
            last.append(MtpInputBlock("mtp_input", (joining,), small=3 * width, uses=depth))
            last += [replace(blocks[kind], uses=depth) for kind in config.mtp_layers]
            paths.append([f"{prefix}mtp.layers.0"])
            paths += [[f"{prefix}mtp.layers.{number}.mixer"] for number in range(len(config.mtp_layers))]
        return ModelShape(
            first=(Block("embeddings", (table,)), *(_vision_blocks(self.architecture, vision) if vision else ())),
            layers=tuple(blocks[kind] for kind in config.layers),
            last=tuple(last),
            paths=paths,
            width=width,
            vocabulary=config.vocab_size,
            stored=stored,
            sharding=self.sharding,
            can_offload=True,
        )

    def model_flops(self, length: float, mtp_depth: int) -> float:
        """Count as NVIDIA does for its TFLOP/s: a forward pass, and a backward pass of twice that.

        Recomputation, routers and images are not counted, and a LoRA job counts as if all weights learned.
        """
        config = self.architecture.language

        def multiplications(kind: LayerKind) -> float:
            block = _layer_block(config, kind)
            matmuls = sum(one.top_k * one.outputs * one.inputs for one in block.matrices if one.name != "gate")
            return matmuls + 3.5 * block.state_values() + block.query_width * length

        layers = sum(map(multiplications, config.layers + mtp_depth * config.mtp_layers))
        return 6 * (layers + (1 + mtp_depth) * config.hidden_size * config.vocab_size)


@dataclass(frozen=True, eq=False, kw_only=True)
class MambaBlock(TensorParallelBlock):
    """The planner's view of a Mamba-2 layer."""

    config: LanguageConfig

    has_fp8_matmuls = True

    @classmethod
    def of(cls, config: LanguageConfig) -> Self:
        width, inner = config.hidden_size, config.mamba_width
        projections = (
            MatrixShape("in_proj", config.in_proj_width, width, tp_heads=0),
            MatrixShape("out_proj", width, inner, tp_heads=0),
        )
        conv = config.conv_width * (config.conv_kernel + config.use_conv_bias)
        return cls("layer", projections, small=width + inner + conv + 3 * config.mamba_num_heads, config=config)

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        width, inner, conv = self.width, self.config.mamba_width, self.config.conv_width
        chunk_states = self.state_values() // 56  # one for each 64 tokens, and for each sequence's remainder
        joined = inner + conv if layout.cp > 1 else 0  # with what earlier ranks hand on
        whole = self.kept_inputs(layout) + 3 * inner + 2 * conv + chunk_states + joined
        gradients = inner + conv + chunk_states + joined  # in the scan, less the norm's freed values
        return Activations(whole, width, width, gradients, optional=layout.tp * width + self.config.in_proj_width)

    def collectives(self, layout: Layout, longest: int, skew: float) -> list[Collective]:
        found = super().collectives(layout, longest, skew)
        if layout.cp > 1:  # the convolution's few tokens, and a state for each rank
            states, ranks = 2 * (layout.cp - 1) * layout.cp * self.state_values(), layout.tp * layout.cp
            found += [Collective(0, ranks), Collective(states / longest, ranks)]
        return found

    def state_values(self) -> int:
        return self.config.mamba_width * self.config.ssm_state_size

    def cache_bytes(self, itemsize: int, length: int) -> int:
        recent = RECENT_TOKENS * self.config.conv_width  # which is a little more than `scan_step` keeps
        return 4 * (self.state_values() + recent) + itemsize * self.config.conv_kernel * self.config.conv_width


class MtpInputBlock(Block):
    """The two norms and the projection that join a token's embedding to the hidden state before it."""

    def activations(self, spec: Spec, layout: Layout, longest: int) -> Activations:
        kept = (5 if self.trained else 2) * self.matrices[0].outputs
        return Activations(kept, kept, kept, 0)


def _layer_block(config: LanguageConfig, kind: LayerKind) -> Block:
    if kind == "mamba":
        return MambaBlock.of(config)
    if kind == "attention":
        return AttentionBlock.of(*config.attention_sizes)
    if kind == "mlp":
        return MlpBlock.of(config.hidden_size, config.intermediate_size)
    return MoeBlock.of(config.moe)


def _vision_blocks(architecture: NemotronHConfig, vision: VisionConfig) -> tuple[Block, Block]:
    width, inner, layers = vision.hidden_size, int(vision.hidden_size * vision.mlp_ratio), vision.num_hidden_layers
    frames = {"embedder": 1, "video_embedder": vision.video_temporal_patch_size}
    patch = 3 * vision.patch_size**2
    embedders = [MatrixShape(name, width, n * patch, adapter="never") for name, n in frames.items() if n]
    positions = (vision.max_img_size // vision.patch_size) ** 2 + vision.num_cls_tokens + vision.num_registers
    small = positions * width + layers * ((6 + 3 * vision.qkv_bias) * width + inner)
    language, hidden = architecture.language, architecture.projector_hidden_size
    linears = MatrixShape("linear_1", hidden, 4 * width), MatrixShape("linear_2", language.hidden_size, hidden)
    return (
        VisionBlock("tower", (*embedders, *vision_layer_matrices(width, inner) * layers), small),
        VisionBlock("projector", linears, (6 if language.mtp_layers else 4) * width),
    )


def _sharding_rules(config: LanguageConfig) -> ShardingRules:
    kinds = {*config.layers, *config.mtp_layers}
    divided = (
        ("mamba", "Mamba groups (n_groups)", config.n_groups),
        ("attention", "query heads (num_attention_heads)", config.num_attention_heads),
        ("mlp", "MLP columns (intermediate_size)", config.intermediate_size),
    )
    return ShardingRules(
        layers=len(config.layers),
        tp_divides={what: count for kind, what, count in divided if kind in kinds},
        experts=config.n_routed_experts if "moe" in kinds else 0,
    )
