format_version: 1
method: lora
objective: sft
model:
  path: gpt_oss
  revision: null
  weights: bf16
  init: checkpoint
  init_std: null
data:
  path: rows.jsonl
  format: auto
  blend: {}
  fill: false
  max_length: 4096
  truncate: false
  packing: true
  validation: 0.0
  split_by: null
  columns: {}
  template: null
  template_args: {}
  prompt_template: null
  tools: []
  confined: false
  image_tokens: null
  image_processor: {}
lora:
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets: null
  experts: shared
  projector: false
  tower: false
  init: null
full:
  language: true
  projector: true
  tower: false
dpo:
  beta: 0.1
  preference_weight: 1.0
  sft_weight: 0.0
  average_preference: false
  average_sft: false
distill:
  teacher: null
  revision: null
  weights: null
  temperature: 1.0
  ratio: 0.5
moe:
  balance_weight: 0.0
  bias_rate: 0.0
  capacity: null
  force_balance: false
train:
  epochs: null
  max_steps: 4
  batch_size: 3
  lr: 0.01
  min_lr: 0.0
  schedule: cosine
  decay: 0.2
  warmup: 0.1
  warmup_steps: null
  optimizer: adamw
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  hidden_dropout: 0.0
  attention_dropout: 0.0
  max_grad_norm: 1.0
  seed: 0
  device: cpu
  dtype: float32
  matmul: bf16
  matmul_exceptions: {}
  mtp_weight: 0.0
  mtp_depth: 2
  save: true
  save_every: 100
  validate_every: 100
  validate_epochs: null
  keep_checkpoints: null
  patience: null
  patience_epochs: null
  min_gain: 0.0
  pack_tokens: 227
  recompute: none
  offload: false
  trace: null
  memory_gib: null
parallel:
  processes: 1
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  shard: 1
  stages: null
  overlap: true
  reduce_dtype: float32
  timeout: 600.0
recipe:
  name: null
  differences: []
