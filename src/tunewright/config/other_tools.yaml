# The keys of Axolotl, LLaMA-Factory, transformers, TRL and PEFT. Spaces separate keys, and * is a wildcard.

# Our setting, and the keys whose value it takes as it is.
renamed:
  model.path: base_model model_name_or_path
  model.revision: revision_of_model model_revision
  data.max_length: sequence_len cutoff_len max_seq_length
  data.validation: val_set_size val_size
  data.system: default_system_message default_system
  data.template: chat_template_jinja chat_template_path
  data.template_args: chat_template_kwargs
  data.template_args.enable_thinking: enable_thinking
  lora.rank: lora_r lora_rank r
  lora.alpha: lora_alpha
  lora.dropout: lora_dropout
  lora.init: lora_model_dir adapter_name_or_path
  lora.dora: peft_use_dora use_dora
  dpo.beta: rl_beta dpo_beta pref_beta
  grpo.generations: num_generations trl.num_generations
  grpo.max_new_tokens: max_completion_length trl.max_completion_length
  grpo.loss: loss_type trl.loss_type
  grpo.reward_weights: trl.reward_weights
  grpo.temperature: trl.temperature
  train.lr: learning_rate
  train.epochs: num_epochs num_train_epochs
  train.max_steps: max_steps
  train.warmup: warmup_ratio
  train.weight_decay: weight_decay
  train.beta1: adam_beta1
  train.beta2: adam_beta2
  train.max_grad_norm: max_grad_norm
  train.seed: seed
  train.keep_checkpoints: save_total_limit
  train.patience: early_stopping_patience early_stopping_steps

# Our setting, and the keys that become it once their value is converted.
converted:
  method: adapter finetuning_type
  objective: rl stage
  grpo.reward: reward_funcs
  model.weights=nvfp4: load_in_4bit quantization_bit
  model.weights=fp8: load_in_8bit
  model.init=random: reinit_weights train_from_scratch
  data.path: datasets dataset dataset_name
  data.validation: test_datasets eval_dataset
  data.columns.text: dataset_text_field
  data.packing: sample_packing neat_packing
  data.truncate: excess_length_strategy
  lora.targets: lora_target_modules lora_target target_modules
  lora.targets=all-linear: lora_target_linear
  lora.alpha, multiplied by the square root of the rank: peft_use_rslora use_rslora
  train.batch_size, which counts a whole step's rows over all GPUs, since gradient accumulation is automatic:
    gradient_accumulation_steps micro_batch_size per_device_train_batch_size
  train.schedule: lr_scheduler lr_scheduler_type
  train.min_lr: cosine_min_lr_ratio
  train.optimizer: optim
  train.dtype: bf16 fp16
  train.matmul=fp8: fp8
  train.save_every: save_steps save_strategy saves_per_epoch
  train.validate_every: eval_steps
  train.validate_epochs: evals_per_epoch eval_strategy evaluation_strategy

# Why a key is not needed, whatever its value.
not_needed:
  Give the run's folder as --out, and add --resume to continue a run.:
    output_dir overwrite_output_dir resume_from_checkpoint auto_resume_from_checkpoints
  The model's classes and tokenizer come from its own files, and its code is never run.:
    model_type type_of_model tokenizer_type processor_type tokenizer_use_fast use_fast_tokenizer trust_remote_code
    is_*_derived_model
  Rows are rendered with the model's own chat template, and data.template names another.: template
  The chat template shows how a turn ends, and no padding is trained on.:
    eot_tokens special_tokens.pad_token pad_to_sequence_len pad_to_multiple_of ignore_pad_token_for_loss
  Each step's rows are packed automatically, which does not change the result.:
    eval_sample_packing sample_packing_* group_by_length batch_flattening multipack_real_batches
    auto_find_batch_size eval_batch_size per_device_eval_batch_size eval_accumulation_steps
  The planner recomputes or offloads what does not fit, and train.recompute and train.offload override it.:
    gradient_checkpointing gradient_checkpointing_kwargs disable_gradient_checkpointing use_reentrant_gc use_unsloth_gc
    activation_offloading layer_offloading low_cpu_mem_usage gpu_memory_limit max_memory device_map lora_on_cpu
    qlora_sharded_model_loading gc_steps torch_empty_cache_steps
  Set parallel.processes to the number of GPUs, and the planner chooses the layout.:
    deepspeed fsdp fsdp_config fsdp_version ddp ddp_* local_rank world_size dp_shard_size dp_replicate_size
    tensor_parallel_size context_parallel_size sequence_parallel_degree use_ray ray_* resources_per_worker
  The fastest kernels for the model and the GPU are chosen automatically.:
    flash_attention flash_attn flash_attn_* sdp_attention xformers_attention flex_attention eager_attention
    attn_implementation experts_implementation torch_compile torch_compile_* lora_*_kernel liger_* enable_liger_kernel
    use_liger_kernel cut_cross_entropy chunked_cross_entropy use_kernels use_unsloth tiled_mlp tf32
  Trained parameters and the optimizer's state always stay in float32.: pure_bf16 upcast_layernorm upcast_lmhead_output
  model.weights alone decides how the base is quantized.:
    quantization_method quantization_type double_quantization bnb_config_kwargs quantize_moe_experts
  Rows are read, tokenized and cached automatically.:
    dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory overwrite_cache preprocessing_*
    dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers
    remove_unused_columns dataset.ds_type dataset.trust_remote_code
  Every step is logged, and the run's report.html has the curves.:
    logging_* plot_loss include_tokens_per_second include_tkps include_num_input_tokens_seen disable_tqdm
    include_effective_tokens_per_second
  Trackers are chosen by their own variables, such as WANDB_PROJECT, MLFLOW_TRACKING_URI or TENSORBOARD_LOGGING_DIR.:
    report_to run_name use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_log_artifacts use_tensorboard
  The hub's client reads HF_TOKEN and HF_HOME from the environment.: hf_use_auth_token hf_hub_token hub_token cache_dir
  After training, `tunewright export` merges and uploads the model.:
    hub_model_id hub_strategy hub_private_repo push_to_hub merge_lora export_*
  Checkpoints are safetensors that can be resumed from, and the one that validates best is exported.:
    save_safetensors save_only_model load_best_model_at_end
  A run with validation data validates at its start, and any run stops if its loss is not finite.:
    do_eval eval_on_start loss_watchdog_*
  After training, `tunewright eval` generates answers and scores them.:
    do_predict predict_with_generate compute_accuracy do_causal_lm_eval eval_table_size eval_max_new_tokens
  Answers are sampled from the weights that are being trained, with no vLLM beside them.:
    use_vllm vllm vllm_mode vllm_server_* vllm_gpu_memory_utilization vllm_tensor_parallel_size trl.use_vllm
    trl.vllm_mode trl.vllm_server_* trl.vllm_enable_sleep_mode trl.vllm_lora_sync
  Each step's answers get one update, so the policy that sampled them is the current one and clipping never acts.:
    epsilon epsilon_high trl.epsilon trl.epsilon_high
  Every tenth step shows some of its answers.:
    log_completions num_completions_to_print trl.log_completions trl.num_completions_to_print
  Unknown settings are always refused.: strict

# Keys that are not needed if they have one of these values, which describe what Tunewright does, and otherwise
# unsupported. A `dataset.` key belongs to a data set's entry.
only:
  do_train: [true]
  adam_epsilon: [1.0e-8]
  chat_template: [tokenizer_default, jinja]
  shuffle_merged_datasets: [true]
  mix_strategy: [concat]
  pref_loss: [sigmoid]
  dpo_loss_type: [sigmoid, [sigmoid]]
  trl.num_iterations: [1]
  trl.top_p: [1]
  trl.top_k: [0]
  trl.repetition_penalty: [1]
  trl.importance_sampling_level: [token]
  trl.mask_truncated_completions: [false]
  trl.sync_ref_model: [false]
  metric_for_best_model: [loss, eval_loss]
  dataset.chat_template: [tokenizer_default, jinja]
  dataset.roles_to_train: [[assistant], [gpt], [gpt, assistant], [assistant, gpt]]
  dataset.train_on_eos: [turn]
  dataset.train_on_eot: [turn]
  dataset.field_thinking: [reasoning_content]
  dataset.message_field_role: &role [role, from]
  dataset.message_field_content: &content [content, value]
  dataset.message_field_training: [train, training, weight]
  dataset.message_property_mappings.role: *role
  dataset.message_property_mappings.content: *content
  dataset.roles.user: &user [user, human]
  dataset.roles.assistant: &assistant [assistant, gpt, model]
  dataset.roles.system: [system]
  dataset.roles.tool: &tool [tool, observation, function]
  dataset.tags.role_tag: *role
  dataset.tags.content_tag: *content
  dataset.tags.user_tag: *user
  dataset.tags.assistant_tag: *assistant
  dataset.tags.system_tag: [system]
  dataset.tags.observation_tag: *tool
  dataset.tags.function_tag: [function_call]

# Why a key is unsupported, unless it is turned off.
unsupported:
  Only assistant turns carry loss. To train on every token, give rows as plain `text`.:
    train_on_inputs train_on_prompt dataset.roles_to_train
  Every assistant turn carries loss, unless its `weight` is 0.: mask_history
  Rows are rendered with the model's own chat template. To use another, name its Jinja file as data.template.:
    chat_template dataset.chat_template
  The model's tokenizer is used as it is, so make this change in a copy of the model's folder.:
    tokens special_tokens.* added_tokens_overrides add_tokens add_special_tokens resize_vocab tokenizer_config
    resize_token_embeddings_to_32x fix_untrained_tokens
  The model's config is used as it is, so make this change in a copy of the model's folder.:
    overrides_of_model_config model_config base_model_config rope_scaling
  LoRA trains only adapters, and method=full trains every layer.:
    lora_modules_to_save modules_to_save additional_target unfrozen_parameters freeze_trainable_* use_llama_pro
  Name layers in lora.targets, and choose the routed experts' adapters with lora.experts.:
    lora_target_parameters peft_layers_to_transform
  Export the earlier adapter --to merged, and give that as the model.: create_new_adapter
  Every row is used. Save the rows that you want as a file, or limit the run with train.max_steps.:
    max_samples dataset.num_samples dataset.shards dataset.skip dataset_exact_deduplication dataloader_drop_last
  To mix data sets by weight, use data.blend with train.max_steps.: mix_strategy interleave_probs
  Build the prompt with data.user_template, or with data.prompt_template for plain text.:
    dataset.type.*format dataset.input_format
  Limit an image's size with data.image_tokens or data.image_processor.: image_max_pixels image_min_pixels image_size
  Name a quantized checkpoint as the model, or set model.weights.: gptq qat quantization
  Only Nemotron-H has a load-balancing loss, which moe.balance_weight sets.: moe_aux_loss_coef
  Each step's answers get one update.: num_iterations steps_per_generation trl.num_iterations
  Tunewright has no equivalent.:
    neftune_noise_alpha loraplus_lr_ratio pissa_init use_galore use_apollo use_badam use_muon use_adam_mini relora
    label_smoothing_factor dpo_label_smoothing disable_shuffling curriculum_sampling streaming save_first_step
    lora_fan_in_fan_out greater_is_better shift_attn use_swanlab use_comet dataset.drop_system_message
    dataset.split_thinking rl reward_model process_reward_model
