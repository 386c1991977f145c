# NVIDIA's recipes with an MTP block set keep_mtp_spec_in_bf16.
train: {matmul_exceptions: {mtp: bf16}}
differences:
  - Weights are gathered in BF16 and quantized where they are used, since the gain from gathering them quantized could
    not be measured without GPUs joined by NVLink.
  - Our native MXFP8 and NVFP4 matmuls need a Blackwell, and have never run on one. Other GPUs emulate them, slowly.
