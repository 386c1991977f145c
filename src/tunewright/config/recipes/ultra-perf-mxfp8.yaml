base: [_balanced, _wsd, _low-precision]
alias: nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx_config
family: latent
published: {tokens_per_s: 2528, tflops: 923}
model: {path: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16, init_std: 0.0099}
train: {batch_size: 256, lr: 8.0e-4, min_lr: 8.0e-6, mtp_weight: 0.3, matmul: mxfp8, recompute: selective, offload: true}
parallel: {processes: 256, tp: 2, ep: 64}
differences:
  - Everything is sharded over all 256 GPUs. NVIDIA shards weights within each 64, and only the optimizer beyond.
  - Selective recomputation redoes Mamba and routed experts, and all that is kept is offloaded. NVIDIA redoes the
    experts' activation, and offloads only their largest tensors.
  - Gradients are summed between processes in BF16, but held in float32.
