# Adapters on the language model, one for all of a layer's experts. Give it WebDataset shards, or rows, with --data.
base: [_super-vl]
method: lora
lora: {rank: 32, alpha: 32, experts: shared}
moe: {bias_rate: 0}
train: {batch_size: 16, lr: 1.0e-4}
differences:
  - The routers' biases stay as they are, so the exported adapter is the model that was trained. NVIDIA updates them,
    and its exported adapter then loses the change.
  - q, k and v each have an adapter, as in PEFT, so each has the whole rank to itself. NVIDIA's share one A.
