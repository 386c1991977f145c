# Benchmarks: mock tokens and fresh weights, with nothing saved.
base: [_common]
gpu: GB200
objective: pretrain
model: {init: random}
data: {format: mock, max_length: 8192}
train: {batch_size: 512, max_steps: 50, warmup: 0.2, mtp_weight: 0, save: false}
parallel: {reduce_dtype: bfloat16}
differences:
  - Every step's loss and gradients are still checked to be finite, so that a run that has diverged is never timed.
