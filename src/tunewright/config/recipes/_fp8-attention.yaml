differences:
  - Attention's core stays in BF16, since an FP8 one could not be checked without a Blackwell GPU.
