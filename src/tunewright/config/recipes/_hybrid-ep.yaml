differences:
  - Tokens reach their experts by NCCL's all-to-all. There is no HybridEP.
