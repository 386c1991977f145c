base: [_super-vl-lora]
alias: nemotron_35_super_vl_peft_16gpu_gb200_bf16_config
gpu: GB200
published: {tokens_per_s: 1072, tflops: 89.8}
parallel: {processes: 16, tp: 2, ep: 16}
