# What all of NVIDIA's recipes have. AdamW's betas, its clipping and float32 masters are Tunewright's defaults too.
method: full
model: {weights: bf16}
train: {beta1: 0.9, beta2: 0.95, max_grad_norm: 1.0, weight_decay: 0.1, schedule: cosine, recompute: none}
differences:
  - FSDP2 shards weights, gradients and moments. NVIDIA shards only the optimizer's state, except in its FSDP recipes.
  - There is no fixed micro batch. Rows are packed, not padded, as the planner finds fastest.
  - The rate would reach train.min_lr one step after the last, not at it.
