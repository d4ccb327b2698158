//! Supervised fine-tuning, on the same models, loop and checkpoints as RL.

mod plan;
mod trainer;

use std::mem::take;

use ferl_base::{Problems, Result};
use ferl_config::{Resolved, SftSettings, resolve_partly};

use self::plan::SftPlan;
use self::trainer::SftTrainer;
use crate::run::{Run, announce};
use crate::supervisor::Supervisor;
use crate::trainer::run_loop;
use crate::{Host, Job, Outcome, Reporter};

/// `ferl sft`.
pub fn sft(job: Job, host: &dyn Host, reporter: &dyn Reporter) -> Result<Outcome> {
    let mut problems = Problems::default();
    let resolved: Resolved<SftSettings> = resolve_partly(&job.sources, &mut problems);
    if resolved.settings.model.path.is_empty() {
        return Err(problems.finish().expect_err("a missing model.path is a problem"));
    }
    resolved.warnings.iter().for_each(|warning| reporter.warn(warning));
    let folder = Some(resolved.settings.trainer.default_local_dir.clone());
    let supervisor = Supervisor::new((&resolved.settings).into(), folder, host, reporter)?;
    supervisor.supervise(job, |job| {
        let is_dry_run = job.dry_run;
        let SftPlan { data, models, spec, run, summary } =
            SftPlan::make(job, &resolved, take(&mut problems), &supervisor)?;
        if let Some(outcome) = announce(Some(&run), &summary, &models, is_dry_run, &supervisor)? {
            return Ok(outcome);
        }
        let (run, worker) = Run::start(run, &supervisor, || supervisor.load(models, &spec))?;
        run_loop(&mut SftTrainer { settings: resolved.settings.clone(), worker, data }, run)
    })
}
