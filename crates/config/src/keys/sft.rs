//! The keys of `ferl sft` that are not fields.

use super::{Inert, Tables};

pub const TABLES: Tables = Tables {
    places: &[
        ("@model", "model"),
        ("@optim", "optim"),
        ("@checkpoint", "checkpoint"),
        ("@engine", "{engine,model.fsdp_config}"),
    ],
    derived: &[(
        "trainer.default_local_dir",
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
    )],
    renames: &[
        ("data.micro_batch_size", "data.micro_batch_size_per_gpu"),
        (
            "data.multiturn.{messages,tools,enable_thinking}_key",
            "data.{messages,tools,enable_thinking}_key",
        ),
        ("data.chat_template", "model.custom_chat_template"),
        ("model.partial_pretrain", "model.path"),
        (
            "engine.override_transformer_config.moe_{aux_loss_coeff,router_load_balancing_type}",
            "model.moe_{aux_loss_coeff,router_load_balancing_type}",
        ),
        (
            "engine.override_mcore_model_config.moe_config.freeze_moe_router",
            "model.freeze_moe_router",
        ),
        (
            "{ulysses_sequence_parallel_size,engine.context_parallel_size,engine.cp,engine.cp_size}",
            "engine.ulysses_sequence_parallel_size",
        ),
        (
            "engine.turbo_config.distributed.{ulysses,expert}_parallel_size",
            "engine.{ulysses_sequence,expert_model}_parallel_size",
        ),
        ("engine.{tp,ep,pp}", "engine.{tensor,expert,pipeline}_model_parallel_size"),
        ("engine.{tp,ep,pp}_size", "engine.{tensor,expert,pipeline}_model_parallel_size"),
        ("model.fsdp_config.fsdp_size", "engine.fsdp_size"),
        ("optim.warmup_steps_ratio", "optim.lr_warmup_steps_ratio"),
        ("optim.lr_scheduler", "optim.lr_scheduler_type"),
        ("trainer.checkpoint", "checkpoint"),
    ],
    switches: &[],
    // Only verl's `fsdp_sft_trainer` calls the model so.
    older_defaults: &[(
        "model.partial_pretrain",
        &[
            "optim.lr=1e-5",
            "optim.betas=[0.9,0.95]",
            "optim.lr_scheduler_type=cosine",
            "optim.lr_warmup_steps_ratio=0.1",
        ],
    )],
    inert: &[
        Inert {
            reason: "They tune verl's data loader. The rows are conversations unless `data.prompt_key` is set and `data.multiturn.enable` is not.",
            keys: &["data.{balance_dp_token,num_workers,pad_mode,use_shm,multiturn.enable}"],
        },
        Inert {
            reason: "They choose or tune one of verl's trainers.",
            keys: &["{engine,model,optim,model.strategy,use_remove_padding}"],
        },
        Inert {
            reason: "They drive verl's profilers.",
            keys: &["profiler.*", "trainer.profile_interval"],
        },
    ],
    refused: &[],
};
