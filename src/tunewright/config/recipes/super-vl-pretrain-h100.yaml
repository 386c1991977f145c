base: [_super-vl-pretrain]
alias: nemotron_35_super_vl_pretrain_64gpu_h100_bf16_config
short_alias: nemotron_35_super_vl_pretrain_config
gpu: H100
published: {tokens_per_s: 1813, tflops: 143.5}
train: {batch_size: 1280, recompute: selective}
parallel: {processes: 64, pp: 2, ep: 32, stages: [38, 50]}
differences:
  - Selective recomputation redoes Mamba, routed experts and the vision encoder, which keep the most activations. NVIDIA
    redoes norms, MoE and vision attention, but flash attention keeps too little to repay that.
