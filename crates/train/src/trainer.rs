//! The one loop: step, validate, save, log.

use std::time::Instant;

use ferl_base::{Result, trace};
use ferl_protocol::{PeakMemory, TowerPasses};

use crate::metrics::MetricsExt;
use crate::profile::Profile;
use crate::run::{Halt, Run, TrainerState};
use crate::{Ending, Metrics, Outcome};

/// What differs between RL and SFT.
pub(crate) trait Trainer: TrainerState {
    fn step(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt>;
    /// Returns no metrics if there is no validation data.
    fn validate(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt>;
}

/// Takes the run's steps. If it ends early, saves what can be saved.
pub(crate) fn run_loop(trainer: &mut dyn Trainer, mut run: Run) -> Result<Outcome> {
    let taken = take_steps(trainer, &mut run);
    if taken.is_err() {
        run.supervisor.check_workers()?;
    }
    let error = match taken {
        Ok(()) => return Ok(run.finish(Ending::Finished)),
        Err(Halt::Interrupted) => {
            run.save_progress(trainer).inspect_err(|_| run.report_last_checkpoint())?;
            run.prune()?;
            return Ok(run.finish(Ending::Interrupted));
        }
        Err(Halt::Stopped(error)) => {
            // The weights may be what is wrong, so no older checkpoint makes way for them.
            match run.save_progress(trainer) {
                Ok(()) => run.suggest_rollback(),
                Err(unsaved) => {
                    // A lost worker is reported in place of whatever error is returned.
                    let shown =
                        if run.supervisor.check_workers().is_ok() { &unsaved } else { &error };
                    run.reporter.warn(&shown.to_string());
                    run.report_last_checkpoint();
                }
            }
            error
        }
        Err(Halt::Failed(error)) => {
            run.report_last_checkpoint();
            error
        }
    };
    // A file that could not be written is only a symptom of a folder that has moved.
    run.supervisor.check_folder().and(Err(error))
}

fn take_steps(trainer: &mut dyn Trainer, run: &mut Run) -> Result<(), Halt> {
    let start_profile = |folder| Profile::start(folder, trainer.worker(), run.reporter);
    let (schedule, _profile) =
        (run.schedule, run.profiled_folder().map(start_profile).transpose()?);
    if schedule.only_validate || (schedule.validate_first && run.step == 0) {
        let metrics = trainer.validate(run.step, run)?;
        run.log(metrics)?;
    } else if run.owes_validation {
        let metrics = trainer.validate(run.step, run)?;
        run.log_owed_validation(metrics)?;
    }
    while run.step < schedule.total_steps && !schedule.only_validate {
        run.check_interrupt()?;
        run.supervisor.check_folder().map_err(Halt::Stopped)?;
        let step = run.begin_step();
        let mut metrics = measured_step(trainer, step, run)?;
        let pruned = run.complete(step, &metrics);

        // The step is done, so it is saved and logged even if its validation fails.
        let mut validated = Ok(());
        if schedule.validates(step) {
            let scores = metrics.time("testing", || trainer.validate(step, run));
            validated = scores.map(|scores| metrics.extend(scores));
        }
        if validated.is_err() {
            run.defer_validation()?;
        }
        let saved = save_if_due(trainer, run, &mut metrics, validated.is_ok());
        if saved.is_err() {
            run.supervisor.check_workers()?;
        }
        let logged = run.log(metrics);
        saved?;
        logged.and(pruned).map_err(Halt::Stopped)?;
        validated?;
    }
    Ok(())
}

/// Takes a step, and adds the share of the peak FLOPs that it reached, the vision towers' work, and
/// a GPU's peak memory.
fn measured_step(trainer: &mut dyn Trainer, step: u64, run: &mut Run) -> Result<Metrics, Halt> {
    // Leaves out the work of any validation since the last step.
    trainer.worker().work().map_err(Halt::Stopped)?;
    trainer.worker().take_tower_passes().map_err(Halt::Stopped)?;
    let (start, phase) = (Instant::now(), trace::phase("step"));
    let mut metrics = trainer.step(step, run)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(phase);
    metrics.set("perf/mfu", trainer.worker().work()? / seconds);
    let passes = trainer.worker().take_tower_passes()?;
    if passes != TowerPasses::default() {
        metrics.set("perf/tower_forward_passes", passes.forward as f64);
        metrics.set("perf/tower_backward_passes", passes.backward as f64);
    }
    metrics.extend(trainer.worker().take_peak_memory()?.into_iter().flat_map(memory_metrics));
    Ok(metrics)
}

/// In GiB, for each phase that has occurred since the last step.
fn memory_metrics(PeakMemory { planned, allocated, reserved }: PeakMemory) -> Metrics {
    let mut metrics = Metrics::new();
    for (name, peaks) in [("planned", planned), ("allocated", allocated), ("reserved", reserved)] {
        for ((phase, bytes), (_, measured)) in peaks.named().into_iter().zip(allocated.named()) {
            let gib = (measured > 0).then_some(bytes as f64 / f64::from(1 << 30));
            metrics.set(format!("perf/{name}_{phase}_gb"), gib);
        }
    }
    metrics
}

/// Saves the checkpoint that the schedule asks for, or else the rolling one if that is due.
fn save_if_due(
    trainer: &mut dyn Trainer,
    run: &mut Run,
    metrics: &mut Metrics,
    may_roll: bool,
) -> Result<()> {
    let is_rolling = !run.schedule.saves(run.step);
    if is_rolling && !(may_roll && run.is_rolling_save_due()) {
        return Ok(());
    }
    let so_far = metrics.clone();
    let save = || run.save(trainer, &so_far, is_rolling).and_then(|()| run.prune());
    match metrics.time("save_checkpoint", save) {
        // Nobody asked for a rolling checkpoint, so a full disk is no reason to stop.
        Err(error) if is_rolling && run.supervisor.check_workers().is_ok() => {
            run.reporter.warn(&format!("the rolling checkpoint was not renewed: {error}"));
            Ok(())
        }
        saved => saved,
    }
}
