base: [_super, _low-precision, _fp8-attention]
alias: nemotron_3_super_pretrain_64gpu_gb200_fp8mx_config
published: {tokens_per_s: 7040, tflops: 600}
train: {matmul: mxfp8}
