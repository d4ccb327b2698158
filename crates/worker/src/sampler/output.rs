//! The tokens that a pass has sampled, from its launch until the host reads them.

use ferl_kernels::Sampled;
use ferl_protocol::Alternatives;
use tch::Tensor;

use super::routes::{RouteRecorder, Run};
use super::staging::Staging;

/// Which draw one sampled row answers, and how to report it.
pub struct Row {
    /// The row's index among the batch's draws.
    pub draw: usize,
    pub alternatives: usize,
    pub temperature: f32,
}

/// An f32 vector: the sampled rows [N, 3], their [alternatives](super::draw::alternatives), and
/// any [routes](super::routes::routed_tokens).
pub enum Values {
    OnHost(Tensor),
    Downloading(Staging),
}

pub struct Output {
    pub rows: Vec<Row>,
    /// Empty unless the pass's routes are recorded.
    pub runs: Vec<Run>,
    pub values: Values,
}

impl Output {
    /// Waits for the pass, and gives its draws in the batch's order. The first call also records its
    /// routes.
    pub fn read(&mut self, recorder: &mut RouteRecorder) -> Vec<(Sampled, Alternatives)> {
        let values = match &mut self.values {
            Values::OnHost(values) => Vec::try_from(&*values).expect("f32 values"),
            Values::Downloading(staging) => staging.downloaded(),
        };
        let (sampled, mut rest) = values.split_at(3 * self.rows.len());
        let mut drawn = vec![Default::default(); self.rows.len()];
        for (row, &sampled) in self.rows.iter().zip(sampled.as_chunks().0) {
            let sampled = Sampled::of_row(sampled);
            let [ids, gaps] = [(); 2].map(|()| rest.split_off(..row.alternatives).expect("enough"));
            let log_prob = |gap: f32| (sampled.log_prob + gap / row.temperature).min(0.0);
            let alternatives = ids.iter().zip(gaps).map(|(&id, &gap)| (id as u32, log_prob(gap)));
            drawn[row.draw] = (sampled, alternatives.collect());
        }
        recorder.record(&std::mem::take(&mut self.runs), rest);
        drawn
    }
}
