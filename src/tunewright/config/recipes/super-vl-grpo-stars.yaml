# NVIDIA's GRPO cookbook for Super VL, which teaches it to count stars. The rows are drawn when they are first needed.
alias: grpo-star-count-nemo-gym
gpu: H200
family: vision
objective: grpo
model: {path: nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16}
data: {path: "builtin://stars-train", validation: "builtin://stars-validation"}
grpo: {reward: boxed, generations: 8, max_new_tokens: 256}
train: {batch_size: 16, max_steps: 10, validate_every: 2, schedule: constant, warmup: 0}
differences:
  - It trains adapters on one GPU, where the frozen experts are quantized (to NVFP4 on an H200). NVIDIA trains all the
    weights on 16 GB200s.
  - The learning rate and the optimizer's other settings are Tunewright's defaults for adapters, and have not been tuned
    on this task. NVIDIA's scores are therefore no forecast of this run's.
  - The pictures follow NVIDIA's description, but their colours, their seeds and the question's wording are ours.
  - An answer's baseline is its whole group's mean reward, as in TRL. NVIDIA leaves the answer itself out.
  - The reward is the boxed metric, which also accepts a count such as 7.0, and gives 0 to an answer that is cut off.
    NVIDIA's accepts only digits.
  - The trainer's own weights sample the answers, and their routing is replayed. NVIDIA samples with vLLM.
