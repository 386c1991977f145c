"""The arithmetic that a model's training needs by definition, as NVIDIA counts it for its TFLOP/s."""

from tunewright.config.architecture import Language, LayerKind


def model_flops(config: Language, length: float, mtp_depth: int) -> float:
    """For each token of rows of this length: a forward pass, and a backward pass of twice that. Recomputation, routers
    and images are not counted, and adapters count as if all weights learned."""
    width, queries = config.hidden_size, config.num_attention_heads * config.head_dim
    mamba = config.mamba_width
    latent = 2 * width * (config.moe_latent_size or 0)
    routed = 2 * config.num_experts_per_tok * config.expert_width * config.moe_intermediate_size
    products: dict[LayerKind, float] = {  # multiplications, each with its addition
        "mamba": width * (2 * mamba + config.conv_width + config.mamba_num_heads) + 3.5 * mamba * config.ssm_state_size,
        "attention": 2 * width * (queries + config.num_key_value_heads * config.head_dim) + queries * length,
        "mlp": 2 * width * config.intermediate_size,
        "moe": 2 * width * config.moe_shared_expert_intermediate_size + latent + routed,
    }
    layers = sum(products[kind] for kind in config.layers + mtp_depth * config.mtp_layers)
    return 6 * (layers + (1 + mtp_depth) * width * config.vocab_size)
