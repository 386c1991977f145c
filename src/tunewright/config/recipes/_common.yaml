# What all of NVIDIA's recipes have. AdamW's betas, its clipping and float32 masters are Tunewright's defaults too.
method: full
model: {weights: bf16}
train: {beta1: 0.9, beta2: 0.95, max_grad_norm: 1.0, weight_decay: 0.1, schedule: cosine, recompute: none, seed: 1234}
differences:
  - FSDP2 shards weights and gradients as well as the optimizer's state, so the same result takes less memory. NVIDIA
    does that only in its FSDP recipes.
  - There is no fixed micro batch. Rows are packed as the planner finds fastest, so no time is spent on padding.
  - The schedule leaves out NVIDIA's first step, whose learning rate is 0, so that every step learns.
