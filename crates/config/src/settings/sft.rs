use std::path::PathBuf;

use serde_json::{Map, Value};

use super::{
    CustomClass, Deadlines, Device, Dtype, ModelSettings, OptimSettings, Period, RaySettings,
    ResumeMode, Truncation,
};

settings! {
    /// The settings of `ferl sft`.
    pub struct SftSettings {
        data: SftDataSettings,
        model: ModelSettings,
        optim: OptimSettings = OptimSettings { lr: 1e-3, ..Default::default() },
        engine: SftEngineSettings,
        trainer: SftTrainerSettings,
        ray_kwargs: RaySettings,
    }

    pub struct SftDataSettings {
        /// The training conversations: Parquet, JSON, JSON Lines or CSV files, joined in this order.
        train_files: Vec<PathBuf>,
        /// The validation conversations. With none, there is no validation.
        val_files: Vec<PathBuf>,
        /// The column that holds the messages. The assistant's turns are learned.
        messages_key: String = "messages".into(),
        /// The column, if present, that holds the tool schemas.
        tools_key: String = "tools".into(),
        /// The column, if present, that sets the chat template's `enable_thinking`.
        enable_thinking_key: String = "enable_thinking".into(),
        /// `enable_thinking` for the rows without it.
        enable_thinking_default: Option<bool>,
        /// Single-turn data: the column that holds the question, in place of `messages_key`.
        prompt_key: Option<String>,
        /// Single-turn data: the column that holds the answer.
        response_key: Option<String>,
        /// The fields that lead to the question, where its column is a struct.
        prompt_dict_keys: Vec<String>,
        /// The fields that lead to the answer, where its column is a struct.
        response_dict_keys: Vec<String>,
        /// Conversations in one optimiser step.
        train_batch_size: usize = 256 => Positive,
        /// The most tokens in a conversation.
        max_length: usize = 1024 => Positive,
        /// Which part of a conversation that is too long is cut off.
        truncation: Truncation,
        /// Train on at most this many rows.
        train_max_samples: Option<usize>,
        /// Validate on at most this many rows.
        val_max_samples: Option<usize>,
        /// Extra variables for the chat template, over those that the model was trained with.
        apply_chat_template_kwargs: Map<String, Value>,
        /// The column, if present, that lists the images which the `<image>` markers stand for.
        image_key: String = "images".into(),
        /// The column, if present, that lists the videos which the `<video>` markers stand for.
        video_key: String = "videos".into(),
        /// The column that would list audio. A row with any is refused.
        audio_key: String = "audios".into(),
        /// Options of the model's processor, such as `max_pixels` or `do_image_splitting`, over those
        /// that the model was trained with.
        mm_processor_kwargs: Map<String, Value>,
        /// Accept a chat template that rewrites earlier turns.
        ignore_input_ids_mismatch: bool,
        /// Hint: conversations in one micro-batch.
        micro_batch_size_per_gpu: Option<usize>,
        /// Hint: size each micro-batch by tokens rather than by conversations.
        use_dynamic_bsz: Option<bool>,
        /// Hint: the most tokens in one micro-batch.
        max_token_len_per_gpu: Option<usize>,
        custom_cls: CustomClass,
    }

    pub struct SftEngineSettings {
        /// Hint: the precision of the forward and backward passes. Unset, it is bf16 on a GPU and
        /// f32 on a CPU.
        dtype: Option<Dtype>,
        /// Hint: the workers that divide each matrix. See
        /// [layouts](parallelism.md#giving-a-layout).
        tensor_model_parallel_size: Option<usize>,
        /// Hint: the workers that divide a micro-batch's tokens.
        ulysses_sequence_parallel_size: Option<usize> = Some(1),
        /// Hint: the workers that divide each layer's experts.
        expert_model_parallel_size: Option<usize> = Some(1),
        /// Hint: ferl has no pipeline, and shards the weights this many times further instead.
        pipeline_model_parallel_size: Option<usize> = Some(1),
        /// Hint: the workers that hold one copy of the weights between them. -1 is the same as
        /// unset: the weights are sharded only where the plan for GPUs chooses to.
        fsdp_size: Option<usize>,
        /// Hint: on a GPU, keep AdamW's two moments in the host's memory.
        optimizer_offload: bool,
    }

    pub struct SftTrainerSettings {
        /// Epochs over the training data.
        total_epochs: usize = 4 => Positive,
        /// Stop after this many steps, if the epochs last that long.
        total_training_steps: Option<usize> => Positive,
        /// Seeds the order of the rows and the initial values of new parameters.
        seed: u64 = 1,
        /// The project's name, for loggers and the default folder.
        project_name: String = "gsm8k-sft".into(),
        /// The run's name, for loggers and the default folder.
        experiment_name: String = "test".into(),
        /// Any of `console`, `file`, `wandb`, `tensorboard` and `mlflow`. Any other name is skipped
        /// with a warning.
        logger: Vec<String> = vec!["console".into()],
        /// Validate at every multiple of this step, and at the last.
        test_freq: Option<Period>,
        /// The run's folder: settings, metrics and checkpoints.
        default_local_dir: PathBuf = "checkpoints/gsm8k-sft/test".into(),
        /// Save a checkpoint at every multiple of this step.
        save_freq: Option<Period>,
        /// Where `save_freq` is off, keep one checkpoint and renew it after this many seconds. 0 keeps none.
        rolling_save_s: f64 = 1800.0 => NonNegative,
        /// Save a checkpoint at the last step.
        save_last: bool = true,
        /// Keep this many checkpoints, the newest. Unset, all stay.
        max_ckpt_to_keep: Option<usize>,
        /// `auto` goes on from the run's latest checkpoint, if there is one.
        resume_mode: ResumeMode,
        /// The `global_step_N` folder that `resume_path` goes on from.
        resume_from_path: Option<PathBuf>,
        /// Write a trace of each phase and kernel, which Perfetto opens, to `profile` in the run's folder.
        profile: bool,
        /// Where to compute. `auto` takes the best device present.
        device: Device,
        /// Hint: CPU threads of each worker.
        num_threads: Option<usize>,
        /// Hint: the number of nodes.
        nnodes: Option<usize>,
        /// Hint: GPUs on each node.
        n_gpus_per_node: Option<usize>,
        /// Workers on each node. Unset, there is one for each GPU, or one on a CPU: see
        /// [clusters](clusters.md).
        n_workers_per_node: Option<usize>,
        /// On GPUs, use the layout's sizes as given, as CPU workers always do, and
        /// park only what is asked for or needed. Otherwise [the plan](memory.md) chooses.
        sizes_as_given: bool,
        /// How many times lost workers are replaced.
        max_restarts: usize = 3,
        deadlines: Deadlines,
    }
}
