//! The one loop: step, validate, save, log.

use ferl_base::{Error, Result};
use ferl_protocol::Worker;
use serde_json::Value;

use crate::metrics::Record;
use crate::profile::{Profile, measured_step};
use crate::run::Run;
use crate::{Ending, Metrics, Outcome};

/// A way of training.
pub(crate) trait Method {
    fn step(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt>;
    /// Empty if there is no validation data.
    fn validate(&mut self, step: u64, run: &mut Run) -> Result<Metrics, Halt>;
    /// What a checkpoint needs besides the step: the worker, and the driver's own state.
    fn state(&mut self) -> (&mut dyn Worker, Value);
}

/// Why a run ends early.
pub(crate) enum Halt {
    Interrupted,
    /// The state is still that of the last completed step, so it is worth saving.
    Stopped(Error),
    /// In the middle of an update.
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) fn drive(method: &mut dyn Method, mut run: Run) -> Result<Outcome> {
    let taken = take_steps(method, &mut run);
    if taken.is_err() {
        run.check_workers()?;
    }
    let error = match taken {
        Ok(()) => return Ok(run.finish(Ending::Finished)),
        Err(Halt::Interrupted) => {
            run.save_progress(method).inspect_err(|_| run.tell_what_is_saved())?;
            run.prune()?;
            return Ok(run.finish(Ending::Interrupted));
        }
        Err(Halt::Stopped(error)) => {
            // The weights may be what is wrong, so no older checkpoint makes way for them.
            match run.save_progress(method) {
                Ok(()) => run.tell_what_is_good(),
                Err(unsaved) => {
                    // A lost worker is reported in place of whatever error is returned.
                    let shown = if run.check_workers().is_ok() { &unsaved } else { &error };
                    run.reporter.warn(&shown.to_string());
                    run.tell_what_is_saved();
                }
            }
            error
        }
        Err(Halt::Failed(error)) => {
            run.tell_what_is_saved();
            error
        }
    };
    // A file that could not be written is only a symptom of a folder that has moved.
    run.check_folder().and(Err(error))
}

fn take_steps(method: &mut dyn Method, run: &mut Run) -> Result<(), Halt> {
    let (schedule, _profile) = (run.schedule, Profile::start(method, run)?);
    if schedule.only_validate || (schedule.validate_first && run.step == 0) {
        let metrics = method.validate(run.step, run)?;
        run.log(metrics)?;
    } else if run.owes_validation {
        let metrics = method.validate(run.step, run)?;
        run.log_owed_validation(metrics)?;
    }
    while run.step < schedule.total_steps && !schedule.only_validate {
        run.check_interrupt()?;
        run.check_folder().map_err(Halt::Stopped)?;
        let step = run.begin_step();
        let mut metrics = measured_step(method, step, run)?;
        let pruned = run.complete(step, &metrics);

        // The step is done, so it is saved and logged even if its validation is not.
        let mut validated = Ok(());
        if schedule.validates(step) {
            validated = metrics
                .time("testing", || method.validate(step, run))
                .map(|scores| metrics.extend(scores));
            if validated.is_err() {
                run.check_workers()?;
                run.owes_validation = true;
                run.reporter
                    .note(&format!("Step {step} will be validated when the run is resumed."));
            }
        }
        let mut saved = Ok(());
        if schedule.saves(step) {
            let so_far = metrics.clone();
            saved = metrics.time("save_checkpoint", || {
                run.save(method, &so_far)?;
                run.prune()
            });
            if saved.is_err() {
                run.check_workers()?;
            }
        } else if validated.is_ok() && run.rolls() {
            let so_far = metrics.clone();
            // Nobody asked for this one, so a full disk is no reason to stop.
            if let Err(error) = metrics.time("save_checkpoint", || run.roll(method, &so_far)) {
                run.check_workers()?;
                run.reporter.warn(&format!("the rolling checkpoint was not renewed: {error}"));
            }
        }
        let logged = run.log(metrics);
        saved?;
        logged.and(pruned).map_err(Halt::Stopped)?;
        validated?;
    }
    Ok(())
}
