# Secrets are not saved here: a ${...} reference stands for each.
data:
  train_files:
  - rows.jsonl
  val_files: []
  prompt_key: prompt
  answer_key: null
  reward_fn_key: data_source
  default_data_source: unknown
  prompt_format: chat
  train_batch_size: 3
  gen_batch_size: null
  max_prompt_length: 512
  max_response_length: 8
  max_trajectory_length: null
  filter_overlong_prompts: false
  truncation: error
  shuffle: false
  seed: null
  base_seed: 0
  train_max_samples: null
  val_max_samples: null
  apply_chat_template_kwargs: {}
  image_key: images
  video_key: videos
  audio_key: audios
  mm_processor_kwargs: {}
  custom_cls:
    path: null
    name: null
model:
  path: model
  tokenizer_path: null
  custom_chat_template: null
  override_config: {}
  backbone: auto
  lora_rank: 0
  lora_alpha: 16.0
  target_modules: all-linear
  exclude_modules: null
  target_parameters: null
  lora_adapter_path: null
  freeze_vision_tower: false
  language_model_only: false
  freeze_moe_router: false
  moe_router_load_balancing_type: none
  moe_aux_loss_coeff: 0.0
  enable_gradient_checkpointing: null
actor:
  ppo_mini_batch_size: 3
  ppo_epochs: 1
  shuffle: false
  data_loader_seed: 42
  clip_ratio: 0.2
  clip_ratio_low: 0.2
  clip_ratio_high: 0.2
  clip_ratio_c: 3.0
  loss_agg_mode: token-mean
  loss_scale_factor: null
  entropy_coeff: 0.0
  use_kl_loss: false
  kl_loss_coef: 0.001
  kl_loss_type: low_var_kl
  tau_pos: 1.0
  tau_neg: 1.05
  dpo_beta: 0.1
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: null
  ppo_max_token_len_per_gpu: null
  tensor_model_parallel_size: null
  policy_loss:
    loss_mode: vanilla
    clip_cov_ratio: 0.0002
    clip_cov_lb: 1.0
    clip_cov_ub: 5.0
    kl_cov_ratio: 0.0002
    ppo_kl_coef: 0.1
    dro_beta: null
  router_replay:
    mode: disabled
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: null
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  fsdp_config:
    optimizer_offload: false
    param_offload: false
ref:
  fsdp_config:
    param_offload: false
rollout:
  n: 4
  temperature: 1.0
  top_p: 1.0
  top_k: null
  do_sample: true
  ignore_eos: false
  limit_images: null
  enable_rollout_routing_replay: false
  seed: 42
  dtype: null
  max_num_seqs: null
  max_num_batched_tokens: null
  gpu_memory_utilization: null
  tensor_model_parallel_size: null
  nnodes: null
  n_gpus_per_node: null
  n_workers_per_node: null
  total_rollout_steps: null
  checkpoint_engine:
    update_weights_bucket_megabytes: null
  val_kwargs:
    n: 1
    temperature: 0.0
    top_p: 1.0
    top_k: null
  agent:
    default_agent_loop: single_turn_agent
    agent_loop_config_path: null
    environment: null
    function: null
    kwargs: {}
    timeout_s: 3600.0
    num_workers: null
    max_episodes: 512
  multi_turn:
    tool_config_path: null
    function_tool_path: null
    interaction_config_path: null
    format: null
    max_assistant_turns: null
    max_user_turns: null
    max_turn_length: null
    window_size: null
    max_parallel_calls: 1
    max_tool_response_length: 256
    tool_response_truncate_side: middle
    tool_timeout_s: 300.0
    use_inference_chat_template: false
hybrid_engine: true
async_training:
  require_batches: null
  trigger_parameter_sync_step: null
  staleness_threshold: null
  partial_rollout: null
  use_rollout_log_probs: null
  compute_prox_log_prob: null
algorithm:
  adv_estimator: grpo
  gamma: 1.0
  lam: 1.0
  high_level_gamma: 0.99
  use_multi_turn_reward: true
  norm_adv_by_std_in_grpo: true
  use_kl_in_reward: false
  kl_penalty: kl
  use_pf_ppo: false
  gdpo_reward_keys: []
  gdpo_reward_weights: []
  dpo_loss_type: sigmoid
  dpo_label_smoothing: 0.0
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    horizon: 10000
    target_kl: 0.1
  pf_ppo:
    reweight_method: pow
    weight_pow: 2.0
  filter_groups:
    enable: false
    metric: reward
    max_num_gen_batches: null
    on_shortfall: stop
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: '2.0'
    rollout_is_batch_normalize: false
    rollout_rs: []
    rollout_rs_threshold: []
    bypass_mode: false
    loss_type: ppo_clip
filter:
  enable: false
  name: reward_variance_top_p
  filter_kwargs:
    topk: 0.2
    top_p: 0.9
    ddof: 0
critic:
  enable: null
  ppo_mini_batch_size: 3
  ppo_epochs: 1
  shuffle: false
  data_loader_seed: 42
  loss_agg_mode: token-mean
  loss_scale_factor: null
  cliprange_value: 0.5
  use_reward_mask: false
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: null
  ppo_max_token_len_per_gpu: null
  model:
    path: model
    tokenizer_path: null
    custom_chat_template: null
    override_config: {}
    backbone: auto
    lora_rank: 0
    lora_alpha: 16.0
    target_modules: all-linear
    exclude_modules: null
    target_parameters: null
    lora_adapter_path: null
    freeze_vision_tower: false
    language_model_only: false
    freeze_moe_router: false
    moe_router_load_balancing_type: none
    moe_aux_loss_coeff: 0.0
    enable_gradient_checkpointing: null
  optim:
    lr: 0.00001
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: null
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  fsdp:
    optimizer_offload: false
    param_offload: false
reward:
  num_workers: null
  timeout_s: 60.0
  max_failure_fraction: 0.5
  on_failure: lowest_score
  score_prompt: false
  custom_reward_function:
    path: reward.py
    name: compute_score
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_kwargs:
    max_resp_len: 8
    overlong_buffer_cfg:
      enable: false
      len: 2
      penalty_factor: 1.0
      log: false
  reward_model:
    enable: false
    model_path: null
    backbone: auto
  sql:
    database_dir: data/NL2SQL/SynSQL-2.5M/databases
    timeout_s: 30.0
    max_rows: 1000000
    max_memory_mb: 1024
env_registry: {}
rollout_manager:
  n_trajectory: null
trainer:
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  ref_update_freq: null
  remove_clip: false
  concat_multi_turn: true
  project_name: verl_examples
  experiment_name: gsm8k
  logger:
  - console
  log_freq: 1
  val_before_train: true
  val_only: false
  test_freq: null
  log_val_generations: 0
  default_local_dir: async
  save_freq: 1
  rolling_save_s: 1800.0
  save_last: true
  max_actor_ckpt_to_keep: null
  max_critic_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  rollout_data_dir: null
  validation_data_dir: null
  profile: false
  device: cpu
  num_threads: null
  nnodes: null
  n_gpus_per_node: null
  n_workers_per_node: null
  sizes_as_given: false
  max_restarts: 3
  deadlines:
    start_s: 300.0
    heartbeat_s: 30.0
    stall_s: 600.0
  v1:
    trainer_mode: colocate_async
    sampler:
      max_off_policy_threshold: 2
      max_off_policy_strategy: wait
    colocate_async:
      num_warmup_batches: 1.0
    separate_async:
      num_warmup_batches: 1.0
      parameter_sync_step: null
ray_kwargs:
  ray_init:
    address: null
    runtime_env: {}
