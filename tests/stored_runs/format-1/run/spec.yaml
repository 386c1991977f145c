format_version: 1
method: lora
objective: sft
model:
  path: model
  revision: null
  weights: bf16
  init: checkpoint
data:
  path: rows.jsonl
  max_length: 4096
  packing: true
  validation: 0.0
  image_processor: {}
lora:
  rank: 2
  alpha: 6.0
  targets: null
  experts: shared
  projector: false
  tower: false
train:
  epochs: null
  max_steps: 4
  batch_size: 4
  lr: 0.01
  schedule: cosine
  warmup: 0.1
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  max_grad_norm: 1.0
  seed: 0
  device: cpu
  dtype: float32
  matmul: bf16
  mtp_weight: 0.3
  mtp_depth: 2
  save_every: 100
  validate_every: 100
  pack_tokens: 278
  recompute: none
parallel:
  processes: 1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
