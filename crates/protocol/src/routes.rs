//! The experts that tokens were routed to, from the pass that records them to those that replay them.
//!
//! A token's routes are its top-k expert ids in each layer that has experts, end to end.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Stands for an expert where none was recorded.
pub const UNROUTED: i16 = -1;

/// The passes whose routes a worker records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteSource {
    /// The sampler's, for the next so many requests, until those end.
    Sampler { requests: usize },
    /// Those that score sequences with the actor.
    Scoring,
}

/// The recorded routes of a sequence's leading tokens. Its other tokens route freely.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub experts: Arc<[i16]>,
    /// The number of expert ids in one token's routes.
    pub width: usize,
    /// Whether the learner uses these experts. Otherwise it only compares them with its own.
    pub is_replayed: bool,
}

impl Routes {
    /// The experts that the token at `index` must use. Empty if it routes freely.
    pub fn replayed(&self, index: usize) -> &[i16] {
        let recorded = self.experts.get(index * self.width..(index + 1) * self.width);
        recorded.filter(|_| self.is_replayed).unwrap_or_default()
    }
}

/// A token in a [`RouteTree`], or `None` for the start of every sequence.
pub type RouteNode = Option<u32>;

/// The routes of one version of the weights, keyed by the whole prefix that ends in their token.
///
/// So routes stay with their tokens however turns are joined or rewritten, and sequences that begin
/// alike have the same routes there, and can share rows of a pack. The first record of a token is
/// the one that is kept.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteTree {
    children: HashMap<(RouteNode, u32), u32>,
    /// Each node's routes, or none for a token that only leads to others.
    routes: Vec<Box<[i16]>>,
}

impl RouteTree {
    /// The node of `token` after `parent`, which takes these `routes` unless it has some.
    pub fn add(&mut self, parent: RouteNode, token: u32, routes: &[i16]) -> RouteNode {
        let node = *self.children.entry((parent, token)).or_insert_with(|| {
            self.routes.push(Box::default());
            self.routes.len() as u32 - 1
        });
        if self.routes[node as usize].is_empty() {
            self.routes[node as usize] = routes.into();
        }
        Some(node)
    }

    fn merge(&mut self, other: Self) {
        if self.routes.is_empty() {
            return *self = other;
        }
        let mut edges = Vec::from_iter(other.children);
        // Nodes are numbered as they are added, so a parent comes before its children.
        edges.sort_unstable_by_key(|&(_, node)| node);
        let mut own: Vec<RouteNode> = Vec::with_capacity(edges.len());
        for (((parent, token), _), routes) in edges.into_iter().zip(other.routes) {
            own.push(self.add(parent.and_then(|parent| own[parent as usize]), token, &routes));
        }
    }

    /// The routes of as many of `tokens` as the tree holds, end to end.
    fn along(&self, tokens: impl Iterator<Item = u32>) -> Vec<i16> {
        let mut node = None;
        let path = Vec::from_iter(tokens.map_while(|token| {
            node = self.children.get(&(node, token)).copied();
            Some(&*self.routes[node? as usize])
        }));
        let unrouted = vec![UNROUTED; path.iter().map(|routes| routes.len()).max().unwrap_or(0)];
        let filled =
            path.iter().map(|routes| if routes.is_empty() { &unrouted[..] } else { routes });
        filled.flatten().copied().collect()
    }
}

/// A [`RouteTree`] for each version of the weights.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteTrees(BTreeMap<u64, RouteTree>);

impl RouteTrees {
    pub fn of_version(&mut self, version: u64) -> &mut RouteTree {
        self.0.entry(version).or_default()
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(version, tree)| self.of_version(version).merge(tree));
    }

    pub fn forget_before(&mut self, version: u64) {
        self.0 = self.0.split_off(&version);
    }

    /// The routes of as many of `inputs` as were recorded, end to end, `width` expert ids for each.
    ///
    /// `draws` has, in order, the index of each input whose pass drew a token, and the version of
    /// that pass. An input takes the routes of the next draw's version, and so not those of a later
    /// version that computed it again. With no draws, the routes are the newest version's.
    pub fn along(&self, inputs: &[u32], draws: &[(usize, u64)], width: usize) -> Vec<i16> {
        let newest = self.0.keys().next_back().copied().unwrap_or_default();
        let last = draws.last().map_or(newest, |&(_, version)| version);
        let changes = draws.windows(2).filter(|pair| pair[0].1 != pair[1].1);
        let ends = changes.map(|pair| (pair[0].0 + 1, pair[0].1)).chain([(inputs.len(), last)]);
        let (mut experts, mut start) = (Vec::new(), 0);
        for (end, version) in ends {
            let tree = self.0.get(&version);
            let all = tree.map_or_else(Vec::new, |tree| tree.along(inputs[..end].iter().copied()));
            if all.len() > start * width {
                experts.resize(start * width, UNROUTED);
                experts.extend(&all[start * width..]);
            }
            start = end;
        }
        experts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(sequences: &[&[(u32, &[i16])]]) -> RouteTree {
        let mut tree = RouteTree::default();
        for sequence in sequences {
            sequence.iter().fold(None, |parent, &(token, routes)| tree.add(parent, token, routes));
        }
        tree
    }

    #[test]
    fn a_prefix_keeps_its_first_record_through_a_merge() {
        let mut merged =
            tree(&[&[(7, &[0, 1]), (8, &[]), (9, &[2, 3])], &[(7, &[4, 4]), (9, &[5, 6])]]);
        let along = |tree: &RouteTree, tokens: &[u32]| tree.along(tokens.iter().copied());
        assert_eq!(along(&merged, &[7, 8, 9, 9]), [0, 1, UNROUTED, UNROUTED, 2, 3]);

        merged.merge(tree(&[&[(8, &[1, 1])], &[(7, &[3, 3]), (8, &[6, 7]), (7, &[1, 0])]]));
        assert_eq!(along(&merged, &[7, 8, 7]), [0, 1, 6, 7, 1, 0]);
        assert_eq!(along(&merged, &[7, 9]), [0, 1, 5, 6]);
        assert_eq!(along(&merged, &[8, 7]), [1, 1]);
        assert!(along(&merged, &[9]).is_empty());
    }

    #[test]
    fn an_input_takes_the_routes_of_the_version_that_drew_the_next_token() {
        let (mut trees, inputs) = (RouteTrees::default(), [5, 6, 7, 8, 9]);
        for (version, computed) in [(1, 3), (2, 3), (3, 5)] {
            let (tree, routes) = (trees.of_version(version), [version as i16; 2]);
            inputs[..computed].iter().fold(None, |parent, &token| tree.add(parent, token, &routes));
        }
        // A prompt of two tokens, and a tool's token at index 4.
        let draws = [(1, 1), (2, 2), (4, 3)];
        assert_eq!(trees.along(&inputs, &draws, 2), [1, 1, 1, 1, 2, 2, 3, 3, 3, 3]);
        assert_eq!(trees.along(&inputs, &[], 2), [3; 10]);
        trees.forget_before(2);
        assert_eq!(trees.along(&inputs, &draws, 2)[2..6], [UNROUTED, UNROUTED, 2, 2]);
    }
}
