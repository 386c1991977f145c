base: [_super-vl-sft]
alias: nemotron_35_super_vl_sft_64gpu_gb200_bf16_config
gpu: GB200
published: {tokens_per_s: 1473, tflops: 123.3}
parallel: {processes: 64, tp: 2, ep: 64}
