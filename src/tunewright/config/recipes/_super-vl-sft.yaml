# The language model and the projector learn. Give it WebDataset shards, or rows, with --data.
base: [_super-vl, _hybrid-ep]
moe: {capacity: 1.1}
train: {batch_size: 1280, max_steps: 2000, warmup: 0.025, lr: 6.0e-6, min_lr: 6.0e-7}
differences:
  - An expert's capacity is for each row, not each rank's part of it. Dropped choices weigh nothing, but save no work.
