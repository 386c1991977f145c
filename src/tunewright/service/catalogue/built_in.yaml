# The catalogue of a server that is started without --models. docs/service.md explains the keys.
customizationTargets:
  overrideExistingTargets: false  # so that a model stays enabled
  targets:
    HuggingFaceTB/SmolLM2-135M-Instruct:
      description: Small enough to train on a laptop.
      model_uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      hf_endpoint: &hub https://huggingface.co
      num_parameters: 134515008
    HuggingFaceTB/SmolVLM-256M-Instruct:
      description: Reads images, and is small enough for a laptop.
      enabled: false
      model_uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
      hf_endpoint: *hub
      num_parameters: 256484928
    nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16:
      enabled: false
      model_uri: hf://nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      hf_endpoint: *hub
      num_parameters: 31577940288
    nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16:
      enabled: false
      model_uri: hf://nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16
      hf_endpoint: *hub
      num_parameters: 32913266240
    nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16:
      enabled: false
      model_uri: hf://nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
      hf_endpoint: *hub
      num_parameters: 123611033088
    nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16:
      description: Reads images.
      enabled: false
      model_uri: hf://nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16
      hf_endpoint: *hub
      num_parameters: 124453395968

customizationConfigTemplates:
  overrideExistingTemplates: false
  templates:
    HuggingFaceTB/SmolLM2-135M-Instruct:
      target: HuggingFaceTB/SmolLM2-135M-Instruct
      max_seq_length: 2048
      training_options: &small
        - &one {training_type: sft, finetuning_type: lora, num_gpus: 1, micro_batch_size: 1}
        - {<<: *one, finetuning_type: lora_merged}
        - {<<: *one, finetuning_type: all_weights}
        - {<<: *one, training_type: dpo}
        - {<<: *one, training_type: dpo, finetuning_type: lora_merged}
        - {<<: *one, training_type: dpo, finetuning_type: all_weights}
        - {<<: *one, training_type: distillation}
        - {<<: *one, training_type: distillation, finetuning_type: lora_merged}
        - {<<: *one, training_type: distillation, finetuning_type: all_weights}
        - {<<: *one, training_type: grpo}
        - {<<: *one, training_type: grpo, finetuning_type: lora_merged}
        - {<<: *one, training_type: grpo, finetuning_type: all_weights}
    HuggingFaceTB/SmolVLM-256M-Instruct:
      target: HuggingFaceTB/SmolVLM-256M-Instruct
      max_seq_length: 4096
      training_options: *small
    nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16:
      target: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      max_seq_length: 4096
      training_options: &medium
        - *one
        - {<<: *one, finetuning_type: lora_merged}
        - {<<: *one, training_type: dpo}
        - {<<: *one, training_type: grpo}
        - {<<: *one, finetuning_type: all_weights, num_gpus: 8}
    nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16:
      target: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16
      max_seq_length: 4096
      training_options: *medium
    nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16:
      target: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
      max_seq_length: 4096
      training_options: &large
        - *one
        - {<<: *one, finetuning_type: lora_merged}
        - {<<: *one, training_type: dpo}
        - {<<: *one, training_type: grpo}
        - {<<: *one, finetuning_type: all_weights, num_gpus: 8, num_nodes: 4}
    nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16:
      target: nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-BF16
      max_seq_length: 4096
      training_options: *large
