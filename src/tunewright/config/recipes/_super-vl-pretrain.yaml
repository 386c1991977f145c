# Continues from the checkpoint with nothing frozen. As in NVIDIA's, only answers and captions carry loss.
# Give it WebDataset shards, or rows with images or videos, with --data.
base: [_super-vl, _hybrid-ep]
full: {tower: true}
train: {lr: 6.0e-6, min_lr: 6.0e-7}
