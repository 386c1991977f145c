base: [_performance, _low-precision]
alias: nemotronh_56b_pretrain_64gpu_gb200_fp8cs_config
family: dense
model: {path: nvidia/Nemotron-H-56B-Base-8K, init_std: 0.02}
train: {batch_size: 192, lr: 3.0e-4, min_lr: 3.0e-5, weight_decay: 0.033, matmul: fp8}
parallel: {processes: 64, tp: 2}
differences:
  - The vocabulary is the model's 131,072 tokens, so the speed is the real model's. NVIDIA's placeholder has 32,000.
  - CUDA graphs are off, since a step of these wide layers measured 2% slower with them on an H200.
