base: [_super]
alias: nemotron_3_super_pretrain_64gpu_gb200_nvfp4_config
published: {tokens_per_s: 7168, tflops: 610}
train:
  matmul: nvfp4
  matmul_exceptions:
    last:14: bf16
    mtp: bf16
    q_proj: bf16
    k_proj: bf16
    v_proj: bf16
    o_proj: bf16
    fc1_latent_proj: bf16
    fc2_latent_proj: bf16
    out_proj: mxfp8
differences:
  - Our native NVFP4 and MXFP8 matmuls need a Blackwell, and have never run on one. Other GPUs emulate them, slowly.
