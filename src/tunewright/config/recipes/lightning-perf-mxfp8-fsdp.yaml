base: [_lightning, _low-precision]
alias: nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx_fsdp_config
published: {tokens_per_s: 28254, tflops: 795.4}
train: {matmul: mxfp8, batch_size: 384}
