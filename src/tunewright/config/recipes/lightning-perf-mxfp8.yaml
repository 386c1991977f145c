base: [_lightning, _cuda-graphs, _low-precision, _fp8-attention]
alias: nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx_config
published: {tokens_per_s: 28672, tflops: 807}
train: {matmul: mxfp8}
