differences:
  - Weights are gathered in BF16, and quantised where they are used.
  - Our native MXFP8 and NVFP4 matmuls need a Blackwell, and have never run on one. Other GPUs emulate them, slowly.
