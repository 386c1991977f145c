base: [_nano, _cuda-graphs]
alias: nemotron_3_nano_pretrain_8gpu_gb200_bf16_config
