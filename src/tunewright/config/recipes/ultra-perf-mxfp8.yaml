base: [_balanced, _wsd, _low-precision]
alias: nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx_config
family: latent
published: {tokens_per_s: 2528, tflops: 923}
model: {path: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16, init_std: 0.0099}
train:
  batch_size: 256
  lr: 8.0e-4
  min_lr: 8.0e-6
  mtp_weight: 0.3
  matmul: mxfp8
  recompute: expert_activation
  offload: experts
parallel: {processes: 256, tp: 2, ep: 64, shard: 64, shard_optimizer: true}
differences:
  - Gradients are summed between processes in BF16, but accumulate in float32, which is more exact.
  - The optimizer's state is split over the four groups of 64 GPUs only for the routed experts, which are 94% of the
    weights. Each group keeps its own for the rest, and so never gathers those weights from another.
