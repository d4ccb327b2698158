//! The keys of `ferl train` and `ferl eval` that are not fields.

use super::{Inert, Refused, Tables, engines};

const CONTEXT_SIZES: &str = "{actor,ref,critic}.ulysses_sequence_parallel_size";

pub const TABLES: Tables = Tables {
    places: &[
        ("@model", "{model,critic.model}"),
        ("@optim", "{actor,critic}.optim"),
        ("@checkpoint", "{actor,critic}.checkpoint"),
        (
            "@engine",
            "{actor.fsdp_config,ref.fsdp_config,critic.fsdp,actor.megatron,ref.megatron,critic.megatron,reward_model.model.fsdp_config,reward_model.megatron}",
        ),
        (
            "@server",
            "{rollout,reward.reward_model.rollout,reward_model.rollout}.engine_kwargs.{vllm,sglang,trtllm}",
        ),
    ],
    derived: &[
        ("actor.clip_ratio_low", "${actor.clip_ratio}"),
        ("actor.clip_ratio_high", "${actor.clip_ratio}"),
        ("critic.ppo_mini_batch_size", "${actor.ppo_mini_batch_size}"),
        ("critic.ppo_epochs", "${actor.ppo_epochs}"),
        ("critic.shuffle", "${actor.shuffle}"),
        ("critic.loss_agg_mode", "${actor.loss_agg_mode}"),
        ("critic.loss_scale_factor", "${actor.loss_scale_factor}"),
        ("critic.use_dynamic_bsz", "${actor.use_dynamic_bsz}"),
        ("critic.model.path", "${model.path}"),
        ("critic.model.language_model_only", "${model.language_model_only}"),
        ("reward.reward_kwargs.max_resp_len", "${data.max_response_length}"),
        (
            "trainer.default_local_dir",
            "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        ),
    ],
    renames: &[
        ("data.tokenizer", "model.tokenizer_path"),
        ("rollout.{prompt,response}_length", "data.max_{prompt,response}_length"),
        ("rollout.multi_turn.max_turns", "rollout.multi_turn.max_assistant_turns"),
        ("rollout.{test_freq,total_epochs}", "trainer.{test_freq,total_epochs}"),
        ("{actor,critic}.ppo_micro_batch_size", "{actor,critic}.ppo_micro_batch_size_per_gpu"),
        ("{actor,critic}.grad_clip", "{actor,critic}.optim.clip_grad"),
        ("actor.policy_loss.rollout_correction", "algorithm.rollout_correction"),
        ("{actor,critic}.freeze_vision_tower", "@model.freeze_vision_tower"),
        ("critic.model.fsdp_config", "critic.fsdp"),
        (
            "{actor,critic}.megatron.{optimizer,param}_offload",
            "{actor.fsdp_config,critic.fsdp}.{optimizer,param}_offload",
        ),
        (
            "{actor,ref,critic}.megatron.{tensor,expert,pipeline}_model_parallel_size",
            "{actor,ref,critic}.{tensor,expert,pipeline}_model_parallel_size",
        ),
        ("{actor,ref,critic}.megatron.context_parallel_size", CONTEXT_SIZES),
        (
            "{actor,ref,critic}.megatron.override_transformer_config.context_parallel_size",
            CONTEXT_SIZES,
        ),
        (
            "{actor.fsdp_config,ref.fsdp_config,critic.fsdp}.ulysses_sequence_parallel_size",
            CONTEXT_SIZES,
        ),
        (
            "{actor.fsdp_config,ref.fsdp_config,critic.fsdp}.turbo_config.distributed.ulysses_parallel_size",
            CONTEXT_SIZES,
        ),
        (
            "{actor.fsdp_config,ref.fsdp_config,critic.fsdp}.turbo_config.distributed.expert_parallel_size",
            "{actor,ref,critic}.expert_model_parallel_size",
        ),
        ("ref.megatron.param_offload", "ref.fsdp_config.param_offload"),
        ("actor.{megatron,veomni}.router_replay.mode", "actor.router_replay.mode"),
        (
            "{actor,critic}.megatron.override_transformer_config.moe_{aux_loss_coeff,router_load_balancing_type}",
            "@model.moe_{aux_loss_coeff,router_load_balancing_type}",
        ),
        (
            "{actor,critic}.megatron.override_mcore_model_config.moe_config.freeze_moe_router",
            "@model.freeze_moe_router",
        ),
        ("custom_reward_function", "reward.custom_reward_function"),
        ("reward_manager", "reward.reward_manager"),
        ("reward_model.reward_manager", "reward.reward_manager.name"),
        ("reward_model.reward_loop_source", "reward.reward_manager.source"),
        (
            "reward_model.reward_loop_{module_path,class_name}",
            "reward.reward_manager.module.{path,name}",
        ),
        (
            "reward_model.{num_workers,reward_kwargs,sandbox_fusion}",
            "reward.{num_workers,reward_kwargs,sandbox_fusion}",
        ),
        ("reward_model.{enable,model.path}", "reward.reward_model.{enable,model_path}"),
        ("reward_model.overlong_buffer", "reward.reward_kwargs.overlong_buffer_cfg"),
        ("reward.timeout", "reward.timeout_s"),
        ("sandbox_fusion", "reward.sandbox_fusion"),
        ("trainer.val_generations_to_log_to_wandb", "trainer.log_val_generations"),
        ("rollout_manager.max_turns", "rollout.multi_turn.max_assistant_turns"),
        ("rollout_manager.window_size", "rollout.multi_turn.window_size"),
        ("rollout_manager.use_multi_turn_reward", "algorithm.use_multi_turn_reward"),
        ("ray_init", "ray_kwargs.ray_init"),
        ("nccl_timeout", "trainer.deadlines.stall_s"),
        ("trainer.ray_wait_register_center_timeout", "trainer.deadlines.start_s"),
    ],
    switches: &[
        ("trainer.remove_previous_ckpt_in_save", "trainer.max_{actor,critic}_ckpt_to_keep"),
        ("trainer.remove_previous_ckpt", "trainer.max_{actor,critic}_ckpt_to_keep"),
    ],
    older_defaults: &[(
        "rollout_manager",
        &[
            "rollout.agent.default_agent_loop=gym_agent",
            "rollout.multi_turn.max_assistant_turns=5",
            "rollout.multi_turn.window_size=5",
            "data.max_trajectory_length=3072",
            "actor.entropy_coeff=0.001",
            "algorithm.use_kl_in_reward=true",
        ],
    )],
    inert: INERT,
    refused: REFUSED,
};

const INERT: &[Inert] = &[
    Inert {
        reason: "They choose or tune one of verl's trainers and its forward passes. ferl has one loop, which computes only what the algorithm needs.",
        keys: &[
            "model_engine",
            "trainer.{use_v1,use_legacy_worker_impl,v1.sync.*}",
            "{actor,ref,critic}.{strategy,use_torch_compile,rollout_n,load_weight}",
            "{actor,ref,critic}.megatron.{tp,pp,cp,ep,tp_size,pp_size,cp_size,ep_size}",
            "{actor,ref}.{entropy_checkpointing,entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,pad_to_length}",
            "actor.{calculate_entropy,calculate_sum_pi_squared,use_fused_kernels,use_remove_padding,use_prefix_grouper,use_rollout_log_probs}",
            "{ref,rollout}.log_prob_{micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,max_token_len_per_gpu}",
            "critic.forward_{micro_batch_size,micro_batch_size_per_gpu,max_token_len_per_gpu}",
            "algorithm.filter_groups.max_inflight_gen_batches",
        ],
    },
    Inert {
        reason: "They tune vLLM or SGLang. ferl samples with the learner's own model, and batches continuously in either `mode`.",
        keys: &[
            "rollout.{name,mode,load_format,max_model_len,scheduling_policy,micro_rollout_batch_size,calculate_log_probs}",
            "rollout.{enforce_eager,cudagraph_capture_sizes,enable_chunked_prefill,enable_prefix_caching,full_determinism}",
            "rollout.{free_cache_engine,enable_sleep_mode,standalone_gpu_memory_utilization,layered_summon,multi_stage_wake_up,update_weights_bucket_megabytes}",
            "rollout.{data_parallel_size,expert_parallel_size,pipeline_model_parallel_size}",
            "rollout.{skip_tokenizer_init,disable_log_stats,moe_load_balance_metrics_interval,router_config_path}",
            "rollout.disaggregation.*",
            "async_training.concurrent_samples_per_replica",
        ],
    },
    Inert {
        reason: "They choose how weights reach verl's samplers. ferl sends them over torch.distributed.",
        keys: &["{rollout,async_training}.checkpoint_engine.*"],
    },
    Inert {
        reason: "They lend the learners' devices to sampling or validation. In ferl a device keeps its job.",
        keys: &[
            "trainer.v1.separate_async.hybrid_rollout.*",
            "async_training.{use_trainer_do_validate,use_dynamic_resource_scheduling}",
            "async_training.dynamic_schedule_{policy,deactivate_ratio,enable_rebalance}",
        ],
    },
    engines::SERVERS,
    Inert {
        reason: "A row's agent decides whether it has several turns, and with which tools. Templates are always checked.",
        keys: &[
            "rollout.multi_turn.{enable,tokenization_sanity_check_mode}",
            "data.{tool_config_path,function_tool_path}",
        ],
    },
    Inert {
        reason: "They tune VAGEN's environment service, which is off.",
        keys: &["rollout_manager.{base_url,timeout,max_workers,n_gpus_per_node}"],
    },
    Inert {
        reason: "They tune VAGEN's logs. ferl stores each image beside the rollout files.",
        keys: &[
            "trainer.{replace_image_tokens_for_logging,log_image.*}",
            "huggingface_hub.{repo_id,private,upload_contents}",
        ],
    },
    Inert {
        reason: "The temperature alone decides whether validation is greedy, as in verl.",
        keys: &["rollout.val_kwargs.do_sample"],
    },
    Inert {
        reason: "The critic reads the actor's tokens.",
        keys: &["critic.model.{tokenizer_path,custom_chat_template}"],
    },
    Inert {
        reason: "They tune verl's data loader.",
        keys: &[
            "data.{val_batch_size,validation_shuffle,dataloader_num_workers,filter_overlong_prompts_workers,use_shm}",
            "data.return_{raw_chat,raw_input_ids,full_prompt,multi_modal_inputs}",
        ],
    },
    Inert {
        reason: "They place or tune the servers that verl scores on.",
        keys: &[
            "{reward.reward_model,reward_model}.{enable_resource_pool,n_gpus_per_node,nnodes}",
            "{reward.reward_model,reward_model}.rollout.*",
            "async_training.enable_reward_queue",
            "reward_model.{strategy,ulysses_sequence_parallel_size,use_reward_loop,launch_reward_fn_async}",
            "reward_model.{micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,forward_max_token_len_per_gpu}",
            "reward_model.model.{fsdp_config.fsdp_size,input_tokenizer,trust_remote_code,use_fused_kernels,use_remove_padding,use_shm}",
        ],
    },
    Inert {
        reason: "The `batch` manager passes other keys of this section to the reward function. No other manager reads them.",
        keys: &["reward.reward_kwargs.*"],
    },
    Inert {
        reason: "They tune Ray and the transport between verl's workers.",
        keys: &[
            "{ray_kwargs,ray_kwargs.ray_init,transfer_queue}.*",
            "critic.nccl_timeout",
            "trainer.{esi_redundant_time,del_local_ckpt_after_load}",
        ],
    },
    Inert {
        reason: "They drive verl's profilers and tracers.",
        keys: &[
            "{global_profiler,trainer.npu_profile}.*",
            "{actor,ref,rollout,critic,reward_model}.profiler.*",
            "rollout.{trace,prometheus}.*",
            "trainer.profile_steps",
        ],
    },
    Inert {
        reason: "The reference model is not trained.",
        keys: &[
            "ref.megatron.override_transformer_config.moe_{aux_loss_coeff,router_load_balancing_type}",
            "ref.megatron.override_mcore_model_config.moe_config.freeze_moe_router",
        ],
    },
    Inert {
        reason: "They only tune a feature whose switch is refused.",
        keys: &[
            "{distillation,skip,trainer.v1.sampler.sampler_kwargs,actor.qat,rollout.qat,rollout.mtp,reward.sandbox_fusion}.*",
            "{actor,ref}.router_replay.{record_file,replay_file}",
            "rollout.skip_dump_dir",
            "reward.{reward_manager.module.name,estimated_tokens_per_request}",
        ],
    },
];

const REFUSED: &[Refused] = &[
    Refused {
        feature: "verl's older chat schedulers and servers",
        instead: Some("move the logic to `rollout.agent.function` or a custom agent loop"),
        keys: &[
            "rollout.multi_turn.{completion_callback,num_repeat_rollouts}",
            "rollout.agent.custom_async_server.{path,name}",
            "rollout.chat_scheduler=examples.ppo_trainer.naive_chat_scheduler.NaiveChatCompletionScheduler",
        ],
    },
    Refused {
        feature: "the AsyncFlow recipe's trainer",
        instead: Some("use `trainer.v1.trainer_mode=separate_async`"),
        keys: &["{async_flow,async_resources}.*"],
    },
    Refused {
        feature: "training or GAE on the tokens of observations",
        instead: None,
        keys: &["rollout_manager.{use_loss_mask,use_gae_mask}=true"],
    },
    Refused {
        feature: "VAGEN's HTTP service for environments",
        instead: Some("without it, they run in ferl's plug-in processes"),
        keys: &["rollout_manager.use_service=false"],
    },
    Refused {
        feature: "uploads to the hub",
        instead: Some("upload the folder that `ferl export` writes"),
        keys: &["huggingface_hub.hf_save_freq"],
    },
    Refused { feature: "distillation", instead: None, keys: &["distillation.enabled=false"] },
    Refused {
        feature: "quantised sampling or training",
        instead: Some("`rollout.dtype=bfloat16` is the smallest format"),
        keys: &["actor.qat.enable=false", "rollout.{quantization,quantization_config_file}"],
    },
    Refused {
        feature: "router replay for the reference model",
        instead: None,
        keys: &["ref.router_replay.mode=disabled"],
    },
    Refused {
        feature: "this change to sampling",
        instead: None,
        keys: &[
            "rollout.repetition_penalty=1",
            "rollout.over_sample_rate=0",
            "rollout.use_fire_sampling=false",
            "rollout.logprobs_mode=processed_logprobs",
            "trainer.v1.sampler.sync_refill_failed_groups=false",
        ],
    },
    Refused {
        feature: "a server's options that may change the model or its sampling",
        instead: Some("use the keys of `rollout` and `model.override_config`"),
        keys: &[
            "{rollout,reward.reward_model.rollout,reward_model.rollout}.engine_kwargs.*",
            "{reward.reward_model,reward_model}.rollout.{quantization,quantization_config_file}",
            "@server.generation_config=vllm",
            "@server.logprobs_mode=processed_logprobs",
        ],
    },
    Refused {
        feature: "replaying stored rollouts",
        instead: None,
        keys: &[
            "skip.{rollout,async_rollout,rollout_tq}.enable=false",
            "rollout.skip_rollout=false",
        ],
    },
    Refused {
        feature: "custom samplers or generators of prompts",
        instead: Some("supply the rows with `data.custom_cls`"),
        keys: &[
            "data.sampler.{class_path,class_name}",
            "data.datagen.{path,name}",
            "trainer.v1.sampler.custom_sampler.{path,name}",
        ],
    },
    Refused {
        feature: "a reference model other than the actor's starting point",
        instead: None,
        keys: &["ref.model.*"],
    },
    Refused {
        feature: "the older form of rejection sampling",
        instead: Some("write both bounds as `rollout_rs_threshold=LOWER_UPPER`"),
        keys: &[
            "algorithm.rollout_correction.{rollout_rs_threshold_lower,rollout_token_veto_threshold}",
        ],
    },
    Refused {
        feature: "the older switch for a plain policy gradient",
        instead: Some("use `loss_type=reinforce` in the same section"),
        keys: &["algorithm.rollout_correction.use_policy_gradient=false"],
    },
    Refused {
        feature: "the older form of importance weights",
        instead: Some(
            "use `algorithm.rollout_correction.rollout_is=token`, with the cap as `rollout_is_threshold`",
        ),
        keys: &["actor.tis_imp_ratio_cap=-1"],
    },
    Refused {
        feature: "the older switch for a token-level loss",
        instead: Some("`actor.loss_agg_mode` chooses, and `token-mean` is its default"),
        keys: &["actor.use_token_level_loss=true"],
    },
    Refused {
        feature: "reward managers of your own",
        instead: Some("put the logic in `reward.custom_reward_function`"),
        keys: &["reward.reward_manager.source=register", "reward.reward_manager.module.path"],
    },
    Refused {
        feature: "rate limits on rewards",
        instead: Some("bound the processes with `reward.num_workers`"),
        keys: &["reward.{max_concurrent,max_rpm,max_tpm}"],
    },
    Refused {
        feature: "code sandboxes",
        instead: Some("call the sandbox from `reward.custom_reward_function`"),
        keys: &["reward.sandbox_fusion.url"],
    },
    Refused {
        feature: "changes to the reward model or its input",
        instead: None,
        keys: &[
            "reward_model.{max_length,model.external_lib}",
            "reward_model.model.override_config.*",
        ],
    },
    Refused {
        feature: "this key for the workers' environment",
        instead: Some("use `ray_kwargs.ray_init.runtime_env.env_vars`"),
        keys: &["trainer.worker_env.*"],
    },
    Refused {
        feature: "this limit on a turn",
        instead: Some("use `rollout.multi_turn.max_turn_length`"),
        keys: &["rollout.single_turn_response_length"],
    },
    Refused {
        feature: "checkpoint callbacks",
        instead: None,
        keys: &["trainer.checkpoint_callback_class"],
    },
];
