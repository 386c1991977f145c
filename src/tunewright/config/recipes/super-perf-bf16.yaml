base: [_super]
alias: nemotron_3_super_pretrain_64gpu_gb200_bf16_config
published: {tokens_per_s: 6602, tflops: 559.4}
