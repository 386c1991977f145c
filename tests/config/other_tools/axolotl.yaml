base_model: model
model_type: AutoModelForCausalLM
tokenizer_type: AutoTokenizer
trust_remote_code: true
strict: false
plugins:
  - axolotl.integrations.liger.LigerPlugin

load_in_8bit: false
load_in_4bit: true
adapter: qlora
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_dropout: 0.05
lora_target_linear: true
peft_use_rslora: true
lora_modules_to_save: [embed_tokens, lm_head]

chat_template: tokenizer_default
datasets:
  - path: data/chats.jsonl
    ds_type: json
    type: chat_template
    field_messages: dialogue
    message_property_mappings: {role: from, content: value}
    roles_to_train: [assistant]
    train_on_eos: turn
dataset_prepared_path: last_run_prepared
val_set_size: 0.25
output_dir: ./outputs/qlora
sequence_len: 256
sample_packing: false
pad_to_sequence_len: true
train_on_inputs: true
special_tokens:
  pad_token: <pad>
  eos_token: <eos>

gradient_accumulation_steps: 3
micro_batch_size: 2
num_epochs: 2
optimizer: paged_adamw_8bit
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
learning_rate: 2e-3
warmup_ratio: 0.1
evals_per_epoch: 2
saves_per_epoch: 1
neftune_noise_alpha: 5

bf16: auto
tf32: false
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}
flash_attention: true
logging_steps: 1
resume_from_checkpoint:
deepspeed: deepspeed_configs/zero2.json
wandb_project: tickets
comet_api_key: not-to-be-printed
