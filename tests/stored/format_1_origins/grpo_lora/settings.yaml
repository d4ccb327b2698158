data:
  train_files:
  - rows.jsonl
  val_files: []
  prompt_key: prompt
  answer_key: null
  reward_fn_key: data_source
  default_data_source: unknown
  prompt_format: chat
  train_batch_size: 2
  gen_batch_size: null
  max_prompt_length: 512
  max_response_length: 8
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  seed: null
  train_max_samples: null
  val_max_samples: null
  apply_chat_template_kwargs: {}
  custom_cls:
    path: null
    name: null
model:
  path: model
  tokenizer_path: null
  custom_chat_template: null
  override_config: {}
  lora_rank: 2
  lora_alpha: 16.0
  target_modules: all-linear
  exclude_modules: null
  lora_adapter_path: null
  enable_gradient_checkpointing: null
actor:
  ppo_mini_batch_size: 2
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
  use_kl_loss: true
  kl_loss_coef: 0.5
  kl_loss_type: low_var_kl
  tau_pos: 1.0
  tau_neg: 1.05
  dpo_beta: 0.1
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: null
  ppo_max_token_len_per_gpu: null
  policy_loss:
    loss_mode: vanilla
    clip_cov_ratio: 0.0002
    clip_cov_lb: 1.0
    clip_cov_ub: 5.0
    kl_cov_ratio: 0.0002
    ppo_kl_coef: 0.1
    dro_beta: null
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
  seed: 42
  dtype: null
  max_num_seqs: null
  max_num_batched_tokens: null
  gpu_memory_utilization: null
  tensor_model_parallel_size: null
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
    max_assistant_turns: null
    max_user_turns: null
    max_turn_length: null
    max_parallel_calls: 1
    max_tool_response_length: 256
    tool_response_truncate_side: middle
    tool_timeout_s: 300.0
    use_inference_chat_template: false
algorithm:
  adv_estimator: grpo
  gamma: 1.0
  lam: 1.0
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
critic:
  enable: null
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  shuffle: false
  data_loader_seed: 42
  loss_agg_mode: token-mean
  loss_scale_factor: null
  cliprange_value: 0.5
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: null
  ppo_max_token_len_per_gpu: null
  model:
    path: model
    tokenizer_path: null
    custom_chat_template: null
    override_config: {}
    lora_rank: 0
    lora_alpha: 16.0
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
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
reward:
  num_workers: null
  timeout_s: 60.0
  max_failure_fraction: 0.5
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
  sql:
    database_dir: data/NL2SQL/SynSQL-2.5M/databases
    timeout_s: 30.0
    max_rows: 1000000
    max_memory_mb: 1024
trainer:
  total_epochs: 30
  total_training_steps: 1
  critic_warmup: 0
  ref_update_freq: null
  remove_clip: false
  project_name: verl_examples
  experiment_name: gsm8k
  logger:
  - console
  log_freq: 1
  val_before_train: true
  val_only: false
  test_freq: null
  log_val_generations: 0
  default_local_dir: grpo_lora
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
  max_restarts: 3
  deadlines:
    start_s: 300.0
    heartbeat_s: 30.0
    stall_s: 600.0
ray_kwargs:
  ray_init:
    address: null
    runtime_env: {}
