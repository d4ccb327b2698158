//! Shares out each worker's memory among weights, the KV pool and activations.

mod choice;
mod cpu;
mod describe;
mod gpu;
mod limits;
mod links;
mod phases;
mod refusal;
mod search;
mod sizing;
mod step_time;
mod vision;

use ferl_base::Result;
use ferl_protocol::{Rank, TowerCaches, WorkerSpec};

pub(super) use self::choice::{Choice, fewest_gpus};
pub(super) use self::cpu::share_host;
use self::sizing::Sizer;
use super::{Hardware, Models, Workload};
use crate::Summary;

/// Sets the pass limits and offloading of each model that these workers hold, and the sampler's
/// limits, or says why the run cannot fit. The spec is that of their first rank.
pub(crate) fn fit(
    hardware: &Hardware,
    models: &mut Models,
    workload: &Workload,
    summary: &mut Summary,
) -> Result<WorkerSpec> {
    models.check_length(workload.longest)?;
    workload.check_responses()?;
    let sizing = Sizer::new(hardware, models, workload).sizing();
    let (longest, meant) = (workload.longest, sizing.actor().sizes.max_positions);
    if longest > meant {
        summary.add(
            "length",
            format!("sequences may reach {longest} tokens, and the model is meant for {meant}"),
        );
    }
    let plan = if hardware.is_gpu { gpu::plan } else { cpu::plan };
    let limits::Limits { passes, offloads, sampler, tapes, predicted } = plan(&sizing, summary)?;
    let tower_caches = TowerCaches { features: sizing.feature_cache(), tapes };
    drop(sizing);
    let held = models.planned.iter_mut().filter(|planned| planned.is_held_by(hardware.kind));
    for ((planned, passes), offload) in held.zip(passes).zip(offloads) {
        (planned.load.limits, planned.load.offload) = (passes.limits, offload);
    }
    let Hardware { device, precision, threads, layout, .. } = *hardware;
    let (rank, side) = (Rank { mesh: layout.mesh, global: 0 }, hardware.side());
    Ok(WorkerSpec { rank, side, device, precision, threads, sampler, tower_caches, predicted })
}
