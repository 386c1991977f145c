base: [_super-vl-pretrain]
alias: nemotron_35_super_vl_pretrain_64gpu_gb200_bf16_config
gpu: GB200
data: {max_length: 8192}
train: {batch_size: 512}
parallel: {processes: 64, tp: 2, ep: 64}
differences:
  - There are no CUDA graphs, which need one shape. NVIDIA pads every row to 8,192 tokens for them, and computes the
    padding, where we pack the rows.
