use std::path::PathBuf;

use serde_json::{Map, Value};

use super::Modules;

settings! {
    /// A model that is trained: the actor, the critic or the model of `ferl sft`.
    pub struct ModelSettings {
        /// A folder in Hugging Face's format, or a name on the hub.
        path: String,
        /// Where the tokenizer is, if not with the model.
        tokenizer_path: Option<String>,
        /// A Jinja template that replaces the model's own.
        custom_chat_template: Option<String>,
        /// Fields that replace those of the model's `config.json`, such as `rope_scaling`.
        override_config: Map<String, Value>,
        /// Whose code computes the model: see [models](models.md#backbones). `auto` is ferl's own where it
        /// can, and otherwise transformers'.
        backbone: BackboneChoice,
        /// The rank of the LoRA adapter. 0 trains all the parameters.
        lora_rank: usize,
        /// The adapter's output is scaled by `lora_alpha / lora_rank`.
        lora_alpha: f64 = 16.0 => Positive,
        /// The layers that get an adapter.
        target_modules: Modules,
        /// Layers that get no adapter, although `target_modules` names them.
        exclude_modules: Option<Modules>,
        /// More weights that get an adapter, by the end of their names, such as `experts.down_proj`.
        target_parameters: Option<Vec<String>>,
        /// A PEFT adapter to go on training.
        lora_adapter_path: Option<PathBuf>,
        /// Leave the [vision tower](vision.md) and its projector as they are.
        freeze_vision_tower: bool,
        /// Load no vision tower. The model reads only text, and its tower is saved as it came.
        language_model_only: bool,
        /// Leave the routers of a [mixture of experts](experts.md) as they are.
        freeze_moe_router: bool,
        /// `aux_loss` adds a loss that evens out the load on the experts.
        moe_router_load_balancing_type: LoadBalancing,
        /// The coefficient of that loss.
        moe_aux_loss_coeff: f64 => NonNegative,
        /// Hint: recompute activations in the backward pass, to save memory.
        enable_gradient_checkpointing: Option<bool>,
    }

    /// AdamW and its schedule.
    pub struct OptimSettings {
        /// The peak learning rate.
        lr: f64 = 1e-6 => NonNegative,
        /// AdamW's decay rates for its two moments.
        betas: [f64; 2] = [0.9, 0.999] => BelowOne,
        /// Decoupled weight decay, on every trained parameter.
        weight_decay: f64 = 0.01 => NonNegative,
        /// The gradient is scaled down to this global norm.
        clip_grad: f64 = 1.0 => Positive,
        /// The learning rate after warm-up. It changes once a training step.
        lr_scheduler_type: Schedule,
        /// Steps of linear warm-up, the first at a rate of 0. Unset, `lr_warmup_steps_ratio`
        /// decides.
        lr_warmup_steps: Option<usize>,
        /// The share of all steps that warm up.
        lr_warmup_steps_ratio: f64 => Fraction,
        /// The cosine schedule's floor, as a share of `lr`.
        min_lr_ratio: f64 => Fraction,
        /// Periods of the cosine. 0.5 falls once from peak to floor.
        num_cycles: f64 = 0.5 => NonNegative,
        /// Whether the cosine schedule counts its steps from 0 rather than 1.
        zero_indexed_step: bool = true,
    }
}

impl ModelSettings {
    /// The coefficient of the experts' auxiliary loss, or 0 if that is switched off.
    pub fn balance_coefficient(&self) -> f64 {
        match self.moe_router_load_balancing_type {
            LoadBalancing::None => 0.0,
            LoadBalancing::AuxLoss => self.moe_aux_loss_coeff,
        }
    }
}

choices! {
    pub enum LoadBalancing {
        None = "none",
        AuxLoss = "aux_loss" | "global_aux_loss",
    }

    pub enum BackboneChoice {
        Auto = "auto",
        Native = "native",
        Transformers = "transformers",
    }

    pub enum Schedule {
        Constant = "constant",
        Cosine = "cosine",
    }
}
