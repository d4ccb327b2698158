//! Chooses the tensor split on GPUs, by the predicted time of a step.

use ferl_protocol::Layout;

use super::memory::Prediction;
use super::sizes::Sizes;
use crate::Summary;

/// The predictions for every layout that the models and a node allow, the smallest split first.
pub(super) struct Splits(pub Vec<(Layout, Prediction)>);

impl Splits {
    /// The fastest that fits, or else the nearest miss.
    pub fn best(&self) -> Layout {
        let best = self.0.iter().min_by_key(|(_, prediction)| prediction);
        best.expect("a split of 1 is always allowed").0
    }

    pub fn describe(&self, sizes: &Sizes, summary: &mut Summary) {
        let chosen = self.best().tensor;
        let times = self.0.iter().map(|(layout, time)| format!("{time} at {}", layout.tensor));
        let times = Vec::from_iter(times).join(", ");
        summary.add("split", format!("{chosen}, chosen by predicted step time: {times}"));
        if let Some(asked) = sizes.tensor.filter(|&asked| asked != chosen) {
            let (key, remedy) = (sizes.tensor_key, "trainer.sizes_as_given=true keeps yours");
            summary.add("adapted", format!("{key}={asked}: the plan chose {chosen}; {remedy}"));
        }
    }
}
