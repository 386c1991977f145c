base: [_common, _experts]
family: vision
model: {path: nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16}
data: {max_length: 4096}
train: {mtp_weight: 0.3, mtp_depth: 2, max_steps: 100, warmup: 0.1, save_every: 100}
parallel: {overlap: false}
