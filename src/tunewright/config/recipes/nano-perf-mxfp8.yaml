base: [_nano, _cuda-graphs, _low-precision, _fp8-attention]
alias: nemotron_3_nano_pretrain_8gpu_gb200_fp8mx_config
published: {tokens_per_s: 34816, tflops: 776}
train: {matmul: mxfp8}
