differences:
  - Weights are gathered in BF16, and quantised where they are used.
  - Only FP8 has native products. MXFP8 and NVFP4 are emulated on every card, and so are slower than BF16.
