//! The sections that configure verl's engines: `@engine` a trainer, and `@server` a sampler.
//!
//! They pass keys on to Megatron, vLLM and the like, some of which change the model, the loss or
//! the sampling. So only the keys that are known to tune are accepted.

use super::{Inert, Refused};

pub const INERT: &[Inert] = &[
    Inert {
        reason: "They tune FSDP, Megatron or their kernels. ferl has one engine, which always packs sequences and fuses operations.",
        keys: &[
            "@engine.{*_parallel_size,*_parallel,vpp,etp,dp_*_size,max_seqlen_per_dp_cp_rank}",
            "@engine.{*offload*,*dtype,mixed_precision*,wrap_policy*,min_num_params,*strategy,reshard_after_forward,*_prefetch,forward_only,seed,full_determinism}",
            "@engine.{use_orig_params,use_torch_compile,use_remove_padding,use_fused_kernels,use_no_sync_*,use_dynamic_bsz,*_per_gpu,pad_*}",
            "@engine.{*mbridge,use_megatron_fsdp,use_distributed_optimizer,override_ddp_config*,entropy_checkpointing,entropy_from_logits_*}",
            "@engine.{dist_checkpointing_*,*_fully_reshardable*,activation_checkpointing,attention_backend*,attn_implementation}",
            "@engine.{backend_config.attn,backend_config.dispatcher,backend_config.enable_deepep,backend_config.enable_fsdp_optimizations}",
            "@engine.{backend_config.experts,backend_config.linear,backend_config.rms_norm,backend_config.rope_fusion}",
            "@engine.{impl_cfg.optimizer,impl_cfg.recompute,impl_cfg.use_thd,turbo_config.distributed.*,turbo_config.memory.*}",
            "@engine.override_transformer_config.{*_parallel_size,*pipeline*,sequence_parallel,context_parallel_algo,cp_comm_type,*overlap*,*p2p*}",
            "@engine.override_transformer_config.{recompute_*,*offload*,distribute_saved_activations,variable_seq_lengths,use_distributed_optimizer}",
            "@engine.override_transformer_config.{*fusion*,*fused*,attention_backend,use_flash_attn,use_naive_l2norm,persist_layer_norm,*cuda_graph*}",
            "@engine.override_transformer_config.{attention_softmax_in_fp32,deterministic_mode,transformer_impl,use_cpu_initialization,*dtype}",
            "@engine.override_transformer_config.{moe_*grouped_gemm,moe_*deepep*,moe_*dispatcher*,moe_layer_recompute}",
        ],
    },
    Inert {
        reason: "They only tune a feature of those engines whose switch is refused.",
        keys: &[
            "@engine.{qat.*,real_nvfp4.*,router_replay.record_file,router_replay.replay_file}",
            "@engine.override_transformer_config.{fp8_recipe,fp8_amax_*,dsa_indexer_use_sparse_loss}",
        ],
    },
];

/// The keys of inference servers, which only the commands that sample have.
pub const SERVERS: Inert = Inert {
    reason: "They tune the servers of vLLM, SGLang, TensorRT-LLM or Dynamo.",
    keys: &[
        "@server.{*backend*,*cuda_graph*,*cudagraph*,compilation_config*,*compile*,enforce_eager,*_all_reduce,disable_cascade_attn,moe_config*}",
        "@server.{*cache*,*caching*,*mem*,*offload*,*_backup,*sleep*,swap_space,block_size,page_size,load_format,dtype,seed,random_seed}",
        "@server.{*parallel*,tp_size,dp_size,ep_size,pp_size,enable_dp_*,enable_attention_dp,enable_ep_moe,*deepep*,*eplb*,*overlap*}",
        "@server.{*schedul*,*prefill*,batch_wait_*,max_num_*,max_running_requests,max_total_tokens,max_batch_size,max_seq_len*,max_model_len}",
        "@server.{context_length,log_*,*_log_*,*metrics*,*timeout*,*port,trust_remote_code,skip_*,*deterministic*,stream_interval}",
        "@server.{additional_config*,enable_auto_tool_choice,tool_call_parser,*worker_num}",
        "rollout.engine_kwargs.dynamo.*",
    ],
};

pub const REFUSED: &[Refused] = &[
    Refused {
        feature: "quantisation-aware training",
        instead: None,
        keys: &["@engine.{qat.enable,real_nvfp4.enable,override_transformer_config.fp8}=false"],
    },
    Refused {
        feature: "router replay in this section",
        instead: Some("the actor of an RL run has `actor.router_replay.mode`"),
        keys: &["@engine.router_replay.mode=disabled"],
    },
    Refused {
        feature: "starting from Megatron's distributed checkpoints",
        instead: Some("give weights in Hugging Face's format as the model's path"),
        keys: &["@engine.use_dist_checkpointing=false"],
    },
    Refused {
        feature: "dropout, a z-loss, or routers' biases that follow the load",
        instead: None,
        keys: &[
            "@engine.override_transformer_config.{attention_dropout,hidden_dropout,moe_z_loss_coeff}=0",
            "@engine.override_transformer_config.{moe_router_bias_update_rate,dsa_indexer_loss_coeff}=0",
        ],
    },
    Refused {
        feature: "an engine's options that may change the model or the loss",
        instead: Some("change the model's fields with `override_config`"),
        keys: &[
            "@engine.*",
            "@engine.load_weight=true",
            "@engine.override_transformer_config.normalization=RMSNorm",
            "@engine.override_transformer_config.swiglu=true",
            "@engine.override_transformer_config.use_arbitrary_attention_mask=false",
        ],
    },
];
