# Nano's shape, with an MTP block.
base: [_nano]
model: {path: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16, revision: b3caaabed0263651a17dc1f2d4ce97e794f76c44}
train: {mtp_weight: 0.3}
