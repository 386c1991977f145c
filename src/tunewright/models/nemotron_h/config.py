"""Nemotron-H's `config.json`, in any of its spellings.

Defaults are transformers'. A `Literal` marks an option that we refuse, because ignoring it would be wrong.
"""

import math
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_validator

from tunewright.models.registry import ConfigSection, aliased
from tunewright.plan.shapes import MoeConfig

LayerKind = Literal["mamba", "attention", "mlp", "moe"]

_KINDS = {
    "M": "mamba",
    "*": "attention",
    "-": "mlp",
    "E": "moe",
    "linear_attention": "mamba",
    "full_attention": "attention",
}


class LanguageConfig(ConfigSection):
    model_type: Literal["nemotron_h"] = "nemotron_h"
    layers: tuple[LayerKind, ...] = Field(min_length=1)
    mtp_layers: tuple[LayerKind, ...]
    vocab_size: PositiveInt = 131072
    hidden_size: PositiveInt = 4096
    layer_norm_epsilon: float = 1e-5
    intermediate_size: PositiveInt = 21504

    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = aliased(128, "head_dim", "attention_head_dim")

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = aliased(8, "mamba_n_groups", "n_groups")
    conv_kernel: PositiveInt = aliased(4, "mamba_d_conv", "conv_kernel")
    use_conv_bias: bool = aliased(True, "mamba_conv_bias", "use_conv_bias")
    time_step_limit: tuple[float, float] = aliased((0.0, math.inf), "mamba_dt_limit", "time_step_limit")

    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True

    n_group: Literal[1] = 1
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    use_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    attention_bias: Literal[False] = False
    tie_word_embeddings: Literal[False] = False
    sliding_window: None = None
    block_configs: None = None

    @model_validator(mode="before")
    @classmethod
    def _read_patterns(cls, config: dict[str, Any]) -> dict[str, Any]:
        def kinds(prefix: str, default: str) -> list[str]:
            spellings = ("layers_block_type", "layer_types", "hybrid_override_pattern")
            pattern = next(filter(None, (config.get(prefix + key) for key in spellings)), default)
            return [_KINDS.get(kind, kind) for kind in pattern]

        # One block is stored, however many times the config says that it is applied.
        mtp = kinds("mtp_", "*E") if config.get("num_nextn_predict_layers") else []
        given = {key: value for key, value in config.items() if value is not None}
        return given | {"layers": kinds("", ""), "mtp_layers": mtp}

    @model_validator(mode="after")
    def _check_sizes(self) -> "LanguageConfig":
        if self.mamba_num_heads % self.n_groups or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("n_groups must divide mamba_num_heads, and num_key_value_heads num_attention_heads")
        if "moe" in self.layers and self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok exceeds n_routed_experts")
        return self

    @property
    def mamba_width(self) -> int:
        return self.mamba_num_heads * self.mamba_head_dim

    @property
    def conv_width(self) -> int:
        return self.mamba_width + 2 * self.n_groups * self.ssm_state_size

    @property
    def in_proj_width(self) -> int:
        return self.mamba_width + self.conv_width + self.mamba_num_heads

    @property
    def attention_sizes(self) -> tuple[int, int, int, int]:
        return self.hidden_size, self.num_attention_heads, self.num_key_value_heads, self.head_dim

    @property
    def moe(self) -> MoeConfig:
        return MoeConfig(
            width=self.hidden_size,
            experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            inner=self.moe_intermediate_size,
            shared_inner=self.moe_shared_expert_intermediate_size,
            latent=self.moe_latent_size,
            normalize_top_k=self.norm_topk_prob,
            routing_scale=self.routed_scaling_factor,
        )


class VisionConfig(ConfigSection):
    model_type: Literal["radio"] = "radio"
    hidden_size: PositiveInt = 1280
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 16
    mlp_ratio: float = 4.0
    layer_norm_eps: float = 1e-6
    patch_size: PositiveInt = 16
    max_img_size: PositiveInt = 2048
    num_cls_tokens: int = 3
    num_registers: int = 7
    qkv_bias: bool = True
    video_temporal_patch_size: PositiveInt | None = 2
    summary_idxs: tuple[int, ...] | None = None

    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu"] = "gelu"
    use_swiglu_ffn: Literal[False] = False
    layerscale_value: float = Field(default=1.0, ge=1, le=1)


class NemotronHConfig(ConfigSection):
    language: LanguageConfig = aliased(..., "text_config", "llm_config")
    vision: VisionConfig | None = aliased(None, "vision_config")
    projector_hidden_size: PositiveInt = 4096
    image_token_id: int | None = aliased(None, "image_token_id", "img_context_token_id")

    downsample_ratio: float = Field(default=0.5, ge=0.5, le=0.5)
    sound_config: None = aliased(None, "audio_config", "sound_config")
