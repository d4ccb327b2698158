//! Records the experts that the sampler's passes choose, for the learner to replay or compare.

use std::collections::HashMap;

use ferl_model::DeviceInput;
use ferl_protocol::{RouteNode, RouteTrees};
use tch::{Kind, Tensor};

use super::scheduler::Sequence;

/// f32 [T, 1 + routes]: each token of a pass, and then its routes. The tokens are there because the
/// host does not know those in flight. `None` for a model without experts.
pub fn routed_tokens(input: &DeviceInput) -> Option<Tensor> {
    Some(Tensor::cat(&[input.tokens.unsqueeze(1), input.routers.routes()?], 1).to_kind(Kind::Float))
}

#[derive(Default)]
pub struct RouteRecorder {
    trees: RouteTrees,
    /// The version of the weights that the passes use.
    version: u64,
    /// How many more of the requests to come are recorded.
    pub requests_left: usize,
    /// For each sequence of the last pass, by id: a length, and the node at which that prefix ends.
    cursors: HashMap<u64, (usize, RouteNode)>,
}

/// One sequence's rows in a pass.
pub struct Run {
    rows: usize,
    /// If it is recorded, the tokens that the host knows. The device has no visual ids.
    known_tokens: Vec<u32>,
    /// The node before its first row, if it is recorded.
    parent: Option<RouteNode>,
}

impl RouteRecorder {
    /// Counts a new request, and says whether it is to be recorded.
    pub fn accepts_request(&mut self) -> bool {
        self.requests_left.checked_sub(1).inspect(|&left| self.requests_left = left).is_some()
    }

    /// No pass may be waiting to be recorded, here and in [`Self::take`].
    pub fn begin_version(&mut self, version: u64) {
        self.cursors.clear();
        self.version = version;
    }

    pub fn take(&mut self) -> RouteTrees {
        self.cursors.clear();
        std::mem::take(&mut self.trees)
    }

    /// Describes a pass as it is launched, from its sequences in the order of their rows. Empty if
    /// none of them is recorded.
    pub fn runs<'a>(&mut self, sequences: impl Iterator<Item = &'a Sequence>) -> Vec<Run> {
        let earlier = std::mem::take(&mut self.cursors);
        let runs = Vec::from_iter(sequences.map(|sequence| {
            let parent = sequence.records_routes.then(|| {
                let tree = self.trees.of_version(self.version);
                let (known, node) = earlier.get(&sequence.id).copied().unwrap_or_default();
                let tokens = sequence.tokens[known..sequence.planned.start].iter();
                let parent = tokens.fold(node, |parent, &token| tree.add(parent, token, &[]));
                self.cursors.insert(sequence.id, (sequence.planned.start, parent));
                parent
            });
            let known_tokens = parent.map_or_else(Vec::new, |_| sequence.known_tokens().to_vec());
            Run { rows: sequence.planned.len(), known_tokens, parent }
        }));
        if self.cursors.is_empty() { Vec::new() } else { runs }
    }

    /// Takes the pass's [`routed_tokens`], once they are on the host.
    pub fn record(&mut self, runs: &[Run], values: &[f32]) {
        if runs.is_empty() || values.is_empty() {
            return;
        }
        let width = values.len() / runs.iter().map(|run| run.rows).sum::<usize>();
        let (tree, mut rest) = (self.trees.of_version(self.version), values);
        for run in runs {
            let rows = rest.split_off(..run.rows * width).expect("a row for each token");
            let Some(parent) = run.parent else { continue };
            rows.chunks(width).enumerate().fold(parent, |parent, (index, row)| {
                let token = run.known_tokens.get(index).copied().unwrap_or(row[0] as u32);
                let routes = Vec::from_iter(row[1..].iter().map(|&expert| expert as i16));
                tree.add(parent, token, &routes)
            });
        }
    }
}
