### model
model_name_or_path: model
trust_remote_code: true
hf_hub_token: not-to-be-printed

### method
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all
loraplus_lr_ratio: 16

### dataset
dataset: instructions,conversations
template: llama3
cutoff_len: 256
max_samples: 1000
train_on_prompt: false
overwrite_cache: true
preprocessing_num_workers: 16
dataloader_num_workers: 4

### output
output_dir: saves/lora/sft
logging_steps: 10
save_steps: 500
plot_loss: true
overwrite_output_dir: true
save_only_model: false
report_to: none

### train
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-2
num_train_epochs: 2.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null

### eval
val_size: 0.25
per_device_eval_batch_size: 1
eval_strategy: steps
eval_steps: 2
