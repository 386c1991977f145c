base: [_balanced, _wsd, _cuda-graphs]
family: latent
model: {path: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16, init_std: 0.014}
train: {lr: 4.5e-4, min_lr: 4.5e-6, mtp_weight: 0.3}
parallel: {processes: 64, tp: 2, ep: 64}
