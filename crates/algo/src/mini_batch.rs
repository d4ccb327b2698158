//! Mini-batches, and how a batch is cut into them.

use ferl_base::{Purpose, Stream};
use ferl_config::LossAggMode;
use ferl_protocol::{Aggregation, Loss, Objective, TokenData};

use crate::batch::ResponseId;
use crate::loss::has_no_gradient;
use crate::row::Row;
use crate::statistics::count_unmasked;

/// The rows of one optimiser step. With `use_pf_ppo` a response can occur more than once.
#[derive(Debug, Clone)]
pub struct MiniBatch {
    pub objective: Objective,
    pub rows: Vec<(ResponseId, TokenData)>,
    /// A row that gets a pass although it has no gradient: see [`Self::ensure_one_pass`].
    pub(crate) probe: Option<usize>,
}

impl MiniBatch {
    /// Supervised learning: the mean negative log-prob of the unmasked tokens. Each row is a group.
    pub fn supervised(masks: Vec<Vec<bool>>) -> Self {
        let aggregation = Aggregation {
            mode: LossAggMode::TokenMean,
            tokens: masks.iter().map(|mask| count_unmasked(mask)).sum(),
            ..Aggregation::default()
        };
        let row = |(group, mask)| {
            (ResponseId { group, index: 0 }, TokenData { mask, ..TokenData::default() })
        };
        Self {
            objective: Objective { loss: Loss::Supervised, aggregation },
            rows: masks.into_iter().enumerate().map(row).collect(),
            probe: None,
        }
    }

    /// Whether no token is unmasked. Such a mini-batch must not step the optimiser.
    pub fn is_empty(&self) -> bool {
        self.rows.iter().all(|(_, tokens)| !tokens.mask.contains(&true))
    }

    /// Whether a worker must run the model on `rows[row]`. A row whose gradient is known to be 0
    /// only counts in the denominators.
    pub fn needs_pass(&self, row: usize) -> bool {
        self.probe == Some(row) || !has_no_gradient(&self.objective, &self.rows[row].1)
    }

    /// Gives the shortest row a pass if no row has a gradient. Where the loss measures the gap to
    /// the sampler, a fault that makes every reward the same must not also hide that gap.
    pub(crate) fn ensure_one_pass(&mut self) {
        let (rows, mask) = (0..self.rows.len(), |row: &usize| &self.rows[*row].1.mask);
        if !rows.clone().any(|row| self.needs_pass(row)) {
            self.probe =
                rows.filter(|row| mask(row).contains(&true)).min_by_key(|row| mask(row).len());
        }
    }
}

/// How one model's update cuts a batch into mini-batches, and aggregates their losses.
pub(crate) struct MiniBatching {
    /// The number of groups in one mini-batch.
    pub groups: usize,
    pub epochs: usize,
    pub shuffle: bool,
    pub seed: u64,
    pub mode: LossAggMode,
    pub scale_factor: f64,
}

impl MiniBatching {
    /// The rows of each mini-batch of each epoch, from the rows of each group.
    ///
    /// Groups stay whole, even when shuffled, so that each prompt is computed once.
    pub fn cut(&self, groups: &[Vec<usize>], step: u64) -> Vec<Vec<usize>> {
        let stream = Stream::new(self.seed, Purpose::MiniBatchOrder).child(step);
        let mut mini_batches = Vec::new();
        for epoch in 0..self.epochs as u64 {
            let mut order = groups.to_vec();
            if self.shuffle {
                stream.child(epoch).shuffle(&mut order);
            }
            for members in order.chunks(self.groups) {
                let mut rows = members.concat();
                rows.sort_unstable();
                mini_batches.push(rows);
            }
        }
        mini_batches
    }

    pub fn mini_batch<'a>(
        &self,
        loss: Loss,
        members: impl IntoIterator<Item = (&'a Row, TokenData)>,
    ) -> MiniBatch {
        let mut aggregation =
            Aggregation { mode: self.mode, scale_factor: self.scale_factor, ..Default::default() };
        let mut rows = Vec::new();
        for (row, tokens) in members {
            aggregation.tokens += row.sampled;
            aggregation.responses += usize::from(row.sampled > 0);
            aggregation.kept_tokens += row.length();
            rows.push((row.id, tokens));
        }
        MiniBatch { objective: Objective { loss, aggregation }, rows, probe: None }
    }
}
