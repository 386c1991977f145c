# Agent traces in micro-batches of 128K tokens, of which each rank holds 4,096.
base: [_super-vl]
alias: nemotron_35_super_vl_sft_long_context_128gpu_gb200_bf16_config
gpu: GB200
data:
  path: togethercomputer/CoderForge-Preview@060fca96cf723b2ebab3181e9e59fafd273df3cb:trajectories/SWE_Rebench
  columns: {images: ""}  # its `image` names a container
  max_length: 131072
  fill: true
train: {batch_size: 8, lr: 5.0e-6, recompute: full, seed: 5678}
parallel: {processes: 128, pp: 2, cp: 32, ep: 64, stages: [38, 50], timeout: 3600}
differences:
  - Attention trades tokens for heads, where NVIDIA uses a ring, so documents need no padding.
  - The projector, which no row reaches, stays frozen, so it is not worn down by weight decay as NVIDIA's is.
  - The balancing loss is for each document, not each micro-batch, so it does not depend on how they are packed.
