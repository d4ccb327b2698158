//! The experts that tokens were routed to, from the pass that records them to those that replay them.
//!
//! A token's routes are its top-k expert ids in each layer that has experts, end to end.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Stands for an expert where none was recorded.
pub const UNROUTED: i16 = -1;

/// The passes whose routes a worker records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteSource {
    /// The sampler's, for the next so many requests.
    Sampler { requests: usize },
    /// Those that score sequences with the actor.
    Scoring,
}

/// The recorded routes of a sequence's leading tokens. Its other tokens route freely.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub experts: Arc<[i16]>,
    /// Whether the learner uses these experts. Otherwise it only compares them with its own.
    pub is_replayed: bool,
}

/// A token in a [`RouteTree`], or `None` for the start of every sequence.
pub type RouteNode = Option<u32>;

/// Routes, keyed by the whole prefix that ends in their token.
///
/// So routes stay with their tokens however turns are joined or rewritten, and sequences that begin
/// alike have the same routes there, as they must to share rows of a pack. The first record of a
/// token is the one that is kept.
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

    pub fn merge(&mut self, other: Self) {
        let mut edges = Vec::from_iter(other.children);
        // Nodes are numbered as they are added, so a parent comes before its children.
        edges.sort_unstable_by_key(|&(_, node)| node);
        let mut own: Vec<RouteNode> = Vec::with_capacity(edges.len());
        for (((parent, token), _), routes) in edges.into_iter().zip(other.routes) {
            own.push(self.add(parent.and_then(|parent| own[parent as usize]), token, &routes));
        }
    }

    /// The routes of as many of `tokens` as the tree holds, end to end.
    pub fn along(&self, tokens: impl Iterator<Item = u32>) -> Arc<[i16]> {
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
        let along = |tree: &RouteTree, tokens: &[u32]| tree.along(tokens.iter().copied()).to_vec();
        assert_eq!(along(&merged, &[7, 8, 9, 9]), [0, 1, UNROUTED, UNROUTED, 2, 3]);

        merged.merge(tree(&[&[(8, &[1, 1])], &[(7, &[3, 3]), (8, &[6, 7]), (7, &[1, 0])]]));
        assert_eq!(along(&merged, &[7, 8, 7]), [0, 1, 6, 7, 1, 0]);
        assert_eq!(along(&merged, &[7, 9]), [0, 1, 5, 6]);
        assert_eq!(along(&merged, &[8, 7]), [1, 1]);
        assert!(along(&merged, &[9]).is_empty());
    }
}
