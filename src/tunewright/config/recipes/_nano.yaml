base: [_balanced]
family: moe
model: {path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, init_std: 0.0173}
train: {lr: 1.6e-3, min_lr: 1.6e-5, weight_decay: 0.033}
parallel: {processes: 8, ep: 8}
