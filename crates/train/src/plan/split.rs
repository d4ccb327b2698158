//! Chooses the tensor split on GPUs, by the predicted time of a step.

use ferl_protocol::Mesh;

use super::memory::Prediction;
use super::sizes::Sizes;
use crate::Summary;

/// How much faster than a smaller split a larger one must be predicted to be. The prediction is
/// rough, and a split gives up graph replay and recovery from running out of memory.
const LEAST_GAIN_PERCENT: u64 = 10;

/// The predictions for every layout that the models and a node allow, the smallest split first.
pub(super) struct Splits(pub Vec<(Mesh, Prediction)>);

impl Splits {
    /// The smallest split that fits and is nearly the fastest, or else the nearest miss.
    pub fn best(&self) -> Mesh {
        let best = self.0.iter().map(|&(_, prediction)| prediction).min();
        let bound = best.expect("a split of 1 is always allowed").slower_by(LEAST_GAIN_PERCENT);
        self.0.iter().find(|(_, prediction)| *prediction <= bound).expect("the best is in bound").0
    }

    pub fn describe(&self, sizes: &Sizes, summary: &mut Summary) {
        let chosen = self.best().tensor;
        let times = self.0.iter().map(|(mesh, time)| format!("{time} at {}", mesh.tensor));
        let times = Vec::from_iter(times).join(", ");
        let rule = format!("the smallest within {LEAST_GAIN_PERCENT}% of the best");
        let line = format!("a tensor split of {chosen}, chosen by predicted step time as {rule}");
        summary.add("split", format!("{line}: {times}"));
        if let Some(asked) = sizes.tensor.filter(|&asked| asked != chosen) {
            let (key, remedy) = (sizes.tensor_key, "trainer.sizes_as_given=true keeps yours");
            summary.add("adapted", format!("{key}={asked}: the plan chose {chosen}; {remedy}"));
        }
    }
}
