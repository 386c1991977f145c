base: [_lightning, _cuda-graphs, _low-precision]
alias: nemotron_3_5_lightning_pretrain_8gpu_gb200_nvfp4_config
train: {matmul: nvfp4}
