//! Tries every choice of what to park in one layout, and keeps the fastest that fits.

use std::fmt;

use ferl_cluster::WorkerKind;
use ferl_protocol::{Offload, Parking, Role};

use super::phases::{Phases, parts};
use super::sizing::{Share, Sizing};
use super::step_time::{StepTime, rearranging};

/// What a plan costs. Plans are compared by these fields, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Prediction {
    /// The bytes that a GPU lacks for the longest sequence.
    gpu_shortfall: u64,
    /// The bytes that the host lacks for what a worker parks.
    host_shortfall: u64,
    /// The bytes that the longest sequence takes of the margin for the allocator's gaps.
    margin_taken: u64,
    /// The parts of models that are parked less than the user asked.
    unmet_hints: usize,
    /// The bytes that a worker parks beyond what it may for speed alone.
    excess_parking: u64,
    step_nanoseconds: u64,
}

impl Prediction {
    /// That of the best choice of what to park in this layout.
    pub fn best(sizing: &Sizing) -> Self {
        let best = Self::of(&best_parking(sizing));
        let step_nanoseconds =
            best.step_nanoseconds.saturating_add((rearranging(sizing) * 1e9) as u64);
        // These two bind within a layout, and are no reason for a slower one.
        Self { unmet_hints: 0, excess_parking: 0, step_nanoseconds, ..best }
    }

    /// A quick bound on [`Self::best`]: all is parked that can be, no copy of weights takes time, and
    /// the host holds only what the GPU lacks room for.
    pub fn bound(sizing: &Sizing) -> Self {
        let most = |model: &Share| {
            let [weights, masters, moments] = model.most_parking();
            Offload { weights, masters, moments }
        };
        let parked = Phases { sizing, offloads: sizing.models.iter().map(most).collect() };
        let unparked = Phases { sizing, offloads: vec![Offload::NONE; sizing.models.len()] };
        let host_shortfall = unparked.shortfall().saturating_sub(sizing.hardware.room_to_park());
        let prediction = Self::timed(&parked, |time| time.total() - time.offloading);
        Self { host_shortfall, unmet_hints: 0, excess_parking: 0, ..prediction }
    }

    fn of(phases: &Phases) -> Self {
        Self::timed(phases, StepTime::total)
    }

    fn timed(phases: &Phases, seconds: fn(StepTime) -> f64) -> Self {
        let (sizing, least) = (phases.sizing, phases.least());
        let models = sizing.models.iter().zip(&phases.offloads);
        let gpu_shortfall = if least > sizing.hardware.memory { phases.shortfall() } else { 0 };
        let time = || seconds(StepTime::new(sizing, &phases.limits()));
        Self {
            gpu_shortfall,
            host_shortfall: phases.parked().saturating_sub(sizing.hardware.room_to_park()),
            margin_taken: least.saturating_sub(sizing.hardware.usable_memory()),
            unmet_hints: models.map(|(model, &offload)| model.unmet_hints(offload)).sum(),
            excess_parking: excess_parking(phases),
            step_nanoseconds: if gpu_shortfall > 0 { 0 } else { (time() * 1e9) as u64 },
        }
    }

    /// The bytes that the GPU, the host and the margin lack.
    pub fn lacks(self) -> [u64; 3] {
        [self.gpu_shortfall, self.host_shortfall, self.margin_taken]
    }

    pub fn fits(self) -> bool {
        self.gpu_shortfall == 0 && self.host_shortfall == 0
    }

    pub fn slower_by(self, percent: u64) -> Self {
        let delay = self.step_nanoseconds / 100 * percent;
        Self { step_nanoseconds: self.step_nanoseconds.saturating_add(delay), ..self }
    }
}

/// For speed alone, a worker may pin its GPU's share of the host. With sizes as given, it may park
/// only what the offload keys ask for.
fn excess_parking(phases: &Phases) -> u64 {
    let Sizing { hardware, models, .. } = phases.sizing;
    if !hardware.sizes_as_given {
        return phases.parked().saturating_sub(hardware.share_to_park());
    }
    models.iter().zip(&phases.offloads).map(|(model, &offload)| model.unasked_bytes(offload)).sum()
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.gpu_shortfall.max(self.host_shortfall), self.margin_taken) {
            (1.., _) => f.write_str("no room"),
            (0, 1..) => f.write_str("a tight fit"),
            (0, 0) => write!(f, "{:.1} s", self.step_nanoseconds as f64 / 1e9),
        }
    }
}

/// If none fits, the nearest miss.
pub(super) fn best_parking<'a>(sizing: &'a Sizing<'a>) -> Phases<'a> {
    let mut choices = vec![Vec::new()];
    for model in sizing.models.iter() {
        let extend = |chosen: Vec<Offload>| {
            model
                .offloads(sizing.hardware.kind)
                .into_iter()
                .map(move |offload| [&chosen[..], &[offload]].concat())
        };
        choices = choices.into_iter().flat_map(extend).collect();
    }
    let plans = choices.into_iter().map(|offloads| Phases { sizing, offloads });
    plans.min_by_key(Prediction::of).expect("parking nothing is a choice")
}

impl Share<'_> {
    /// For its weights, masters and moments, the most that a worker can park them.
    fn most_parking(&self) -> [Parking; 3] {
        let load = &self.planned.load;
        // The sampler computes with the actor's weights.
        let weights_stay =
            load.role == Role::Actor || load.shares_with.is_some() || self.scores_beside_pool;
        let most = Offload {
            weights: if weights_stay { Parking::Never } else { Parking::WhenIdle },
            masters: if self.can_park_masters { Parking::Streamed } else { Parking::Never },
            moments: Parking::Streamed,
        };
        parts(&self.sizes, most).map(|(bytes, most)| if bytes == 0 { Parking::Never } else { most })
    }

    /// Every choice for this model, those that park less first.
    fn offloads(&self, kind: WorkerKind) -> Vec<Offload> {
        use Parking::{Never, Streamed, WhenIdle, WhileSampling};
        let choices: &[Parking] = match kind {
            WorkerKind::Learner => &[Never, WhenIdle, Streamed],
            _ => &[Never, WhileSampling, WhenIdle, Streamed],
        };
        let [weights, masters, moments] =
            self.most_parking().map(|most| choices.iter().copied().filter(move |&it| it <= most));
        let mut offloads = Vec::new();
        for weights in weights {
            for masters in masters.clone() {
                offloads.extend(moments.clone().map(|moments| Offload {
                    weights,
                    masters,
                    moments,
                }));
            }
        }
        offloads
    }

    /// The bytes of the parts that `offload` parks more than the user asked.
    fn unasked_bytes(&self, offload: Offload) -> u64 {
        let [asked, given] =
            [self.planned.offload.asked(), offload].map(|it| parts(&self.sizes, it));
        let parts = asked.into_iter().zip(given);
        parts.filter_map(|((bytes, asked), (_, given))| (given > asked).then_some(bytes)).sum()
    }

    /// How many of its parts `offload` parks less than the user asked and a worker could.
    pub(super) fn unmet_hints(&self, offload: Offload) -> usize {
        let [asked, given] =
            [self.planned.offload.asked(), offload].map(|it| parts(&self.sizes, it));
        let parts = asked.into_iter().zip(given).zip(self.most_parking());
        parts.filter(|&(((_, asked), (_, given)), most)| given < asked.min(most)).count()
    }
}
