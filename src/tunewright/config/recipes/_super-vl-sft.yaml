# The language model and the projector learn. Give it WebDataset shards, or rows, with --data.
base: [_super-vl, _hybrid-ep]
moe: {capacity: 1.1}
train: {batch_size: 1280, max_steps: 2000, warmup: 0.025, lr: 6.0e-6, min_lr: 6.0e-7, save_every: 200}
differences:
  - An expert's capacity is for each row, not each rank's part of it, so the layout does not change what is dropped.
    Dropped choices are computed and weigh nothing, which is less work than NVIDIA's padding to the capacity.
