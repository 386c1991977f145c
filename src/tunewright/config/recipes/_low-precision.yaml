differences:
  - Weights are gathered in BF16, and quantised where they are used.
  - Only FP8 has native matmuls. MXFP8 and NVFP4 are emulated on every GPU, and so are slower than BF16.
