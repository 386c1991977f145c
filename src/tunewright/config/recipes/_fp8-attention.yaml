differences:
  - Attention's core stays in BF16, not FP8.
