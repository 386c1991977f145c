base: [_lightning, _cuda-graphs]
alias: nemotron_3_5_lightning_pretrain_8gpu_gb200_bf16_config
published: {tokens_per_s: 28750, tflops: 809.2}
