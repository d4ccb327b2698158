//! Chooses the layout on GPUs, by the predicted time of a step.

use ferl_base::count;
use ferl_cluster::Shape;
use ferl_protocol::Mesh;

use super::search::Prediction;
use super::sizing::{Sizer, Sizing};
use crate::Summary;
use crate::plan::layout::{Allowed, Layout, Named};
use crate::plan::{Hardware, Models, Workload};

/// How much faster than a smaller split a larger one must be predicted to be. The prediction is
/// rough, and a split gives up graph replay and recovery from running out of memory.
const LEAST_GAIN_PERCENT: u64 = 10;

/// Once a layout fits, offloading is searched in at most this many besides the plain ones.
const MOST_SEARCHED: usize = 32;

/// A refusal looks for a job of up to this many GPUs that would fit.
const MOST_GPUS: usize = 4096;

/// The outcome of a search.
pub(in crate::plan) struct Choice {
    /// The fastest layout that fits, or else the nearest miss.
    best: (Layout, Prediction),
    /// The plain layouts whose split stays on a node, the smallest split first.
    plain: Vec<(Layout, Prediction)>,
    /// The number of layouts that were compared.
    compared: usize,
}

impl Choice {
    pub fn new(
        hardware: &Hardware,
        allowed: &Allowed,
        models: &Models,
        workload: &Workload,
    ) -> Self {
        let sizings = sizings(&Sizer::new(hardware, models, workload), allowed, |_| true);
        let (compared, predict) =
            (sizings.len(), |it: &Sizing| (it.hardware.layout, Prediction::best(it)));
        let (plain, others): (Vec<_>, _) = sizings.iter().partition(|it| {
            let Hardware { layout, shape, .. } = it.hardware;
            layout.is_plain() && shape.workers_per_node.is_multiple_of(layout.mesh.tensor)
        });
        let plain = Vec::from_iter(plain.into_iter().map(predict));
        let mut best = *plain.iter().min_by_key(|it| it.1).expect("a split of 1 is always allowed");

        // Branch and bound: no offloading can make a layout better than its bound.
        let mut others = Vec::from_iter(others.into_iter().map(|it| (Prediction::bound(it), it)));
        others.sort_by_key(|&(bound, _)| bound);
        for (searched, (bound, sizing)) in others.into_iter().enumerate() {
            let may_go_on = searched < MOST_SEARCHED || (bound.fits() && !best.1.fits());
            if bound >= best.1 || !may_go_on {
                break;
            }
            best = std::cmp::min_by_key(best, predict(sizing), |it| it.1);
        }
        Self { best, plain, compared }
    }

    /// A plain layout if one has room, since it moves no weights and its replicas keep their own
    /// pace. Otherwise the best of all.
    pub fn layout(&self) -> Layout {
        self.smallest_split().unwrap_or(self.best.0)
    }

    /// The smallest plain split that is nearly the fastest of them, unless another layout has more
    /// room for the longest sequence.
    fn smallest_split(&self) -> Option<Layout> {
        let fastest = self.plain.iter().map(|&(_, prediction)| prediction).min()?;
        let bound = fastest.slower_by(LEAST_GAIN_PERCENT);
        let &(layout, _) = self.plain.iter().find(|&&(_, prediction)| prediction <= bound)?;
        (fastest.lacks() <= self.best.1.lacks()).then_some(layout)
    }

    pub fn describe(&self, summary: &mut Summary) {
        let (fastest, time) = self.best;
        let times = self.plain.iter().map(|(it, time)| format!("{time} at {}", it.mesh.tensor));
        let (times, layouts) = (Vec::from_iter(times).join(", "), count(self.compared, "layout"));
        let mut add = |line| summary.add("layout", line);
        match self.smallest_split() {
            _ if !time.fits() => add(format!("none of {layouts} fits, and this is the nearest")),
            None => add(format!(
                "the fastest of {layouts} by predicted step time, {time}; a tensor split within a node gives {times}"
            )),
            Some(Layout { mesh: Mesh { tensor, .. }, .. }) => {
                let rule = format!("the smallest within {LEAST_GAIN_PERCENT}% of the best");
                add(format!(
                    "a tensor split of {tensor}, chosen by predicted step time as {rule}: {times}"
                ));
                if self.plain.iter().all(|&(_, plain)| time.slower_by(LEAST_GAIN_PERCENT) < plain) {
                    let (mesh, split) = (Named(fastest.mesh), fastest.sampling.tensor);
                    add(format!(
                        "the fastest of {layouts} would take {time}, and runs if given with trainer.sizes_as_given=true: {mesh}, with a split of {split} for any sampling"
                    ));
                }
            }
        }
    }
}

/// Each allowed mesh that is `wanted`, with each of the sampler's.
fn sizings<'a>(
    sizer: &Sizer<'a>,
    allowed: &Allowed,
    wanted: impl Fn(&Mesh) -> bool,
) -> Vec<Sizing<'a>> {
    let sized = |mesh| (mesh, sizer.sampled(mesh));
    let of_sampler = allowed.sampling_meshes().map(|it| Vec::from_iter(it.into_iter().map(sized)));
    let mut sizings = Vec::new();
    for mesh in allowed.meshes().into_iter().filter(wanted) {
        let models = sizer.shares(mesh);
        let own = || vec![(mesh, models[0].sizes.clone().into())];
        for (sampling, sampled) in of_sampler.clone().unwrap_or_else(own) {
            let hardware = Hardware { layout: Layout { mesh, sampling }, ..sizer.hardware };
            sizings.push(Sizing::new(hardware, sizer.workload, models.clone(), sampled));
        }
    }
    sizings
}

/// The fewest GPUs, from the job's own upwards and on nodes like its own, for which a search finds a
/// plan. The error is the most that were tried.
pub(in crate::plan) fn fewest_gpus(
    hardware: &Hardware,
    models: &Models,
    workload: &Workload,
) -> Result<Shape, usize> {
    let mut sizer = Sizer::new(hardware, models, workload);
    let mut fits = |shape: &Shape| {
        sizer.hardware = Hardware { sizes_as_given: false, ..hardware.resized(*shape) };
        let allowed = Allowed::new(*shape, hardware.kind, models, workload);
        // Sharding over fewer than all peers only saves time.
        let is_lean = |mesh: &Mesh| [1, mesh.peers()].contains(&mesh.shards);
        let sizings = sizings(&sizer, &allowed, is_lean);
        sizings.iter().any(|it| Prediction::bound(it).fits() && Prediction::best(it).fits())
    };
    let own = hardware.shape;
    let per_node =
        if own.nodes == 1 { hardware.most_workers_per_node() } else { own.workers_per_node };
    let on_one_node =
        (own.workers_per_node..per_node).map(|it| Shape { workers_per_node: it, ..own });
    if let Some(shape) = on_one_node.into_iter().find(&mut fits) {
        return Ok(shape);
    }
    // More nodes may fit worse, if the heads do not divide them. Powers of two suit most models, so
    // the first of those that fits bounds the search.
    let on = |nodes| Shape { nodes, workers_per_node: per_node, ..own };
    let powers = (0..=(MOST_GPUS / per_node).max(1).ilog2()).map(|power| on(1 << power));
    let enough = powers.filter(|it| it.nodes >= own.nodes).find(&mut fits).ok_or(MOST_GPUS)?;
    let fewer = (own.nodes.max(enough.nodes / 2 + 1)..enough.nodes).map(on).find(&mut fits);
    Ok(fewer.unwrap_or(enough))
}
