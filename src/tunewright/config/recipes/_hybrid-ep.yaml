differences:
  - Tokens reach their experts by NCCL's all-to-all, since HybridEP could not be checked without GPUs joined by NVLink.
