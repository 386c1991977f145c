# Nano's shape, with an MTP block.
base: [_nano]
model: {path: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16}
train: {mtp_weight: 0.3}
