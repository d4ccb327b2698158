use std::path::PathBuf;

use super::{Deadlines, Device, TrainerV1Settings};

settings! {
    pub struct TrainerSettings {
        /// Epochs over the training data.
        total_epochs: usize = 30 => Positive,
        /// Stop after this many steps, if the epochs last that long.
        total_training_steps: Option<usize> => Positive,
        /// The actor is first updated at this step. Before it, only the critic learns.
        critic_warmup: usize,
        /// Copy the actor to the reference model at every multiple of this step.
        ref_update_freq: Option<usize>,
        /// Mask out the responses that reach the length limit.
        remove_clip: bool,
        /// `false` shows the model only an environment's latest observation, and makes each turn a
        /// row with its own reward and its own limits on length.
        concat_multi_turn: bool = true,
        /// The project's name, for loggers and the default folder.
        project_name: String = "verl_examples".into(),
        /// The run's name, for loggers and the default folder.
        experiment_name: String = "gsm8k".into(),
        /// Any of `console`, `file`, `wandb`, `tensorboard` and `mlflow`. Any other name is skipped
        /// with a warning.
        logger: Vec<String> = vec!["console".into()],
        /// Report to the loggers at every multiple of this step. `metrics.jsonl` gets every step.
        log_freq: usize = 1 => Positive,
        /// Validate before the first step.
        val_before_train: bool = true,
        /// Validate once, and do not train.
        val_only: bool,
        /// Validate at every multiple of this step, and at the last.
        test_freq: Option<usize>,
        /// Validation responses to show to the loggers.
        log_val_generations: usize,
        /// The run's folder: settings, metrics and checkpoints.
        default_local_dir: PathBuf = "checkpoints/verl_examples/gsm8k".into(),
        /// Save a checkpoint at every multiple of this step.
        save_freq: Option<usize>,
        /// Where `save_freq` is off, keep one checkpoint and renew it after this many seconds. 0 keeps none.
        rolling_save_s: f64 = 1800.0 => NonNegative,
        /// Save a checkpoint at the last step.
        save_last: bool = true,
        /// Keep this many of the actor's checkpoints, the newest. Unset, all stay.
        max_actor_ckpt_to_keep: Option<usize>,
        /// Keep this many of the critic's checkpoints, the newest. Unset, all stay.
        max_critic_ckpt_to_keep: Option<usize>,
        /// `auto` goes on from the run's latest checkpoint, if there is one.
        resume_mode: ResumeMode,
        /// The `global_step_N` folder that `resume_path` goes on from.
        resume_from_path: Option<PathBuf>,
        /// Write each step's responses to `STEP.jsonl` in this folder.
        rollout_data_dir: Option<PathBuf>,
        /// Write each validation's responses to `STEP.jsonl` in this folder.
        validation_data_dir: Option<PathBuf>,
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
        v1: TrainerV1Settings,
    }
}

choices! {
    pub enum ResumeMode {
        Auto = "auto",
        Disable = "disable",
        ResumePath = "resume_path",
    }
}
