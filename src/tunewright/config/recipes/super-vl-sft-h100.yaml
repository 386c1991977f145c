base: [_super-vl-sft]
alias: nemotron_35_super_vl_sft_64gpu_h100_bf16_config
short_alias: nemotron_35_super_vl_sft_config
gpu: H100
published: {tokens_per_s: 1929, tflops: 161.5}  # after NVIDIA changed it to tp 2 and full recomputation
train: {recompute: selective}
parallel: {processes: 64, pp: 2, ep: 32, stages: [44, 44]}
differences:
  - Selective recomputation redoes Mamba and routed experts, which keep the most activations. NVIDIA redoes norms, MoE
    and attention's core, but flash attention keeps too little to repay that.
