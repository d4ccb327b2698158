//! The keys of the sections that the actor, the critic and `ferl sft` share.

use super::{Inert, Refused};

pub const RENAMES: &[(&str, &str)] = &[
    ("@optim.warmup_style", "@optim.lr_scheduler_type"),
    ("@checkpoint.contents", "@checkpoint.save_contents"),
];

pub const INERT: &[Inert] = &[
    Inert {
        reason: "They choose kernels, or where and how precisely the optimiser's state is kept.",
        keys: &[
            "@model.{use_remove_padding,use_liger,use_fused_kernels,enable_activation_offload,use_shm}",
            "@model.{fused_kernel_options,tiled_mlp}.*",
            "@optim.use_{checkpoint_opt_param_scheduler,precision_aware_optimizer,layer_wise_distributed_optimizer}",
            "@optim.{main_grads,exp_avg,exp_avg_sq}_dtype",
            "@optim.override_optimizer_config.{optimizer_cpu_offload,optimizer_offload_fraction,overlap_cpu_optimizer_d2h_h2d}",
            "@optim.override_optimizer_config.{use_precision_aware_optimizer,foreach,fused}",
            "trainer.balance_batch",
        ],
    },
    Inert {
        reason: "The model's own processor counts an image's tokens, with the model's patch size.",
        keys: &["data.image_patch_size"],
    },
    Inert {
        reason: "ferl never runs code that comes with a model or a dataset.",
        keys: &["@model.trust_remote_code", "data.trust_remote_code"],
    },
    Inert {
        reason: "A checkpoint is always complete, holds weights in Hugging Face's format, and stays in the run's folder.",
        keys: &[
            "@checkpoint.{save_contents,async_save,strict}",
            "@checkpoint.mbridge_config.*",
            "trainer.default_hdfs_dir",
        ],
    },
    Inert { reason: "The schedule's length is the run's.", keys: &["@optim.total_training_steps"] },
    Inert {
        reason: "It is the length of Megatron's schedule, and is refused where a cosine or a warm-up ratio would read it.",
        keys: &["@optim.lr_decay_steps"],
    },
    Inert {
        reason: "They only tune multi-token prediction, Muon or Megatron's LoRA and schedules, whose switches are refused.",
        keys: &[
            "@model.{mtp,lora}.*",
            "@optim.lr_wsd_{decay_style,decay_steps}",
            "@optim.muon_{momentum,nesterov,split_qkv,scale_mode,coefficient_type,num_ns_steps,tp_mode}",
            "@optim.muon_{fp32_matmul_prec,extra_scale_factor,scalar_optimizer,match_adamw_update_rms}",
        ],
    },
];

pub const REFUSED: &[Refused] = &[
    Refused {
        feature: "Megatron's LoRA keys",
        instead: Some("use `lora_rank`, `lora_alpha` and `lora_adapter_path` in the same section"),
        keys: &["@model.lora.rank=0", "@model.lora.adapter_path"],
    },
    Refused {
        feature: "LoRA dropout, or other kinds of adapter",
        instead: None,
        keys: &["@model.lora.dropout=0", "@model.lora.type=lora"],
    },
    Refused {
        feature: "model code or a `config.json` from elsewhere",
        instead: Some("change the model's fields with `override_config`"),
        keys: &["@model.{external_lib,hf_config_path}"],
    },
    Refused {
        feature: "multi-token prediction",
        instead: None,
        keys: &["@model.mtp.{enable,enable_train,enable_rollout}=false"],
    },
    Refused {
        feature: "optimisers other than plain AdamW",
        instead: None,
        keys: &[
            "@optim.optimizer=AdamW|adamw|adam",
            "@optim.optimizer_impl=torch.optim",
            "@optim.override_optimizer_config.*",
        ],
    },
    Refused {
        feature: "Megatron's schedules",
        instead: Some("use `lr_scheduler_type` and `min_lr_ratio` in the same section"),
        keys: &[
            "@optim.{lr_decay_style,weight_decay_incr_style}=constant",
            "@optim.{min_lr,lr_warmup_init}=0",
        ],
    },
    Refused {
        feature: "resuming from a part of a checkpoint",
        instead: Some(
            "to take only the weights, give the checkpoint's `huggingface` folder as the model's path",
        ),
        keys: &[
            "@checkpoint.load_contents=[model,optimizer,extra]|[model,optimizer,extra,hf_model]|${.save_contents}|${checkpoint.save_contents}",
        ],
    },
];
