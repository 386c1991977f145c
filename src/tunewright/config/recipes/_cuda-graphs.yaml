differences:
  - Training uses no CUDA graphs.
