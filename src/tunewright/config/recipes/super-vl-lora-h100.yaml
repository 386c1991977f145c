base: [_super-vl-lora]
alias: nemotron_35_super_vl_peft_16gpu_h100_bf16_config
short_alias: nemotron_35_super_vl_peft_config
gpu: H100
published: {tokens_per_s: 728, tflops: 61.0}
parallel: {processes: 16, tp: 4, pp: 2, ep: 8, stages: [38, 50]}
