//! What a command is given, what it shows while it runs, and what it returns.

use std::path::PathBuf;
use std::sync::Arc;

use ferl_algo::Plugins;
use ferl_config::Sources;
use ferl_data::RowSource;
use ferl_reward::RewardFunction;
use ferl_runs::Metrics;

#[derive(Clone, Default)]
pub struct Job {
    pub sources: Sources,
    /// Check everything, show the plan and stop.
    pub dry_run: bool,
    /// Rows to use in place of `data.train_files`.
    pub train_rows: Option<Arc<dyn RowSource>>,
    /// Rows to use in place of `data.val_files`.
    pub val_rows: Option<Arc<dyn RowSource>>,
    /// A function to use in place of `reward.custom_reward_function.path`.
    pub reward: Option<Arc<dyn RewardFunction>>,
    /// Tells `reward` from the function that an earlier start of the run had.
    pub reward_checksum: Option<u32>,
    pub plugins: Plugins,
}

#[derive(Debug, Clone)]
pub struct Outcome {
    pub ending: Ending,
    /// The last step that was completed.
    pub step: u64,
    /// The run's folder, if the command has one.
    pub folder: Option<PathBuf>,
    /// The newest `global_step_N` that the run wrote or resumed from.
    pub checkpoint: Option<PathBuf>,
    /// The metrics of the last step, or of the evaluation.
    pub metrics: Metrics,
}

impl Outcome {
    /// The outcome of a command that took no step.
    pub(crate) fn empty(ending: Ending) -> Self {
        Self { ending, step: 0, folder: None, checkpoint: None, metrics: Metrics::new() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// The folder already held the last step.
    AlreadyFinished,
    Interrupted,
    DryRun,
}

/// The plan, as it is shown at start-up.
#[derive(Debug, Clone, Default)]
pub struct Summary {
    /// A topic, such as `model`, and one line about it. A topic may repeat.
    pub lines: Vec<(&'static str, String)>,
    /// For a dry run, the resolved settings as YAML.
    pub settings: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Progress {
    /// Steps that are complete, those before a resume included.
    pub step: u64,
    /// The steps of the whole run, or 0 for an evaluation.
    pub total_steps: u64,
    /// What the run is doing, such as "sampling".
    pub phase: &'static str,
    /// How much of the phase is done, and of how much.
    pub part: Option<(usize, usize)>,
}

/// Shows a run to its user.
pub trait Reporter {
    fn summary(&self, summary: &Summary);
    fn progress(&self, progress: Progress);
    /// Called only if `trainer.logger` has `console`. Step 0 is the validation before training.
    fn step(&self, step: u64, metrics: &Metrics);
    /// Called only if `trainer.logger` has `console`.
    fn samples(&self, step: u64, samples: &[ValidationSample]);
    fn note(&self, text: &str);
    fn warn(&self, text: &str);
}

impl ferl_runs::Console for &dyn Reporter {
    fn note(&self, text: &str) {
        Reporter::note(*self, text);
    }

    fn warn(&self, text: &str) {
        Reporter::warn(*self, text);
    }
}

/// One of `trainer.log_val_generations`.
#[derive(Debug, Clone)]
pub struct ValidationSample {
    pub input: String,
    pub output: String,
    pub score: Option<f64>,
}
