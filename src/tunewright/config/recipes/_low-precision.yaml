# NVIDIA's recipes with an MTP block set keep_mtp_spec_in_bf16.
train: {matmul_exceptions: {mtp: bf16}}
differences:
  - Weights are gathered in BF16 and quantized where they are used, since the gain from gathering them quantized could
    not be measured without GPUs joined by NVLink.
  - Only FP8 has native matmuls. MXFP8 and NVFP4 are emulated on every GPU, and so are slower than BF16.
