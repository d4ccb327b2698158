//! Divides rows among replicas, by the tokens and the images that they will compute.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ferl_base::Result;
use ferl_protocol::{ItemTable, Load, Mesh, Precision, Sequence};
use ferl_worker::memory::Footprint;

/// What a model's forward pass costs, in tokens of its backbone.
#[derive(Clone, Copy, Default)]
pub struct Costs {
    /// The tower's work for one visual token.
    tower: f64,
    trains_tower: bool,
}

impl Costs {
    pub fn of(load: &Load, mesh: Mesh) -> Self {
        // Context workers divide the tower's work as they do the backbone's.
        let mesh = Mesh::new(1, mesh.tensor);
        let sizes = Footprint { precision: Precision::Float32, mesh, is_gpu: false }.sizes(load);
        let tower = sizes.tower.flops as f64 / sizes.flops_per_token as f64;
        Self { tower, trains_tower: sizes.trains_tower }
    }

    /// Beside a backbone that also runs backward, a frozen tower has one pass in three.
    pub fn in_update(self) -> Self {
        Self { tower: if self.trains_tower { self.tower } else { self.tower / 3.0 }, ..self }
    }
}

/// The indices of each replica's rows.
///
/// Adjacent rows of one prompt stay together, so that it is computed once, unless they exceed a
/// replica's share. Each replica gets its largest groups first: the micro-batches that replicas run
/// at the same time are then alike, and none waits long for another's gradients.
pub fn balance(
    rows: &[&Sequence],
    replicas: usize,
    costs: Costs,
    items: &ItemTable,
) -> Result<Vec<Vec<usize>>> {
    let indices = Vec::from_iter(0..rows.len());
    let shown = rows.iter().map(|row| items.shown_in(row.token_lists()));
    let shown = shown.collect::<Result<Vec<_>>>()?;
    let cost = |group: &[usize]| {
        let repeated = (group.len() - 1) * rows[group[0]].prompt.len();
        let tokens = group.iter().map(|&row| rows[row].tokens()).sum::<usize>() - repeated;
        let items = group.iter().flat_map(|&row| &shown[row]).map(|it| (it.digest, it.ids.len()));
        let visual_tokens: usize = BTreeMap::from_iter(items).into_values().sum();
        tokens + (visual_tokens as f64 * costs.tower) as usize
    };
    let groups = indices.chunk_by(|&a, &b| rows[a].prompt == rows[b].prompt);
    let share = groups.clone().map(cost).sum::<usize>().div_ceil(replicas);
    let mut chunks: Vec<(usize, &[usize])> = groups
        .flat_map(|group| group.chunks(group.len().div_ceil(pieces(cost(group), share))))
        .map(|chunk| (cost(chunk), chunk))
        .collect();
    chunks.sort_by_key(|&(cost, _)| Reverse(cost));

    let mut shares = vec![(0, Vec::new()); replicas];
    for (cost, chunk) in chunks {
        let (load, rows) = shares.iter_mut().min_by_key(|(load, _)| *load).expect("a replica");
        *load += cost;
        rows.extend(chunk);
    }
    Ok(shares.into_iter().map(|(_, rows)| rows).collect())
}

/// The pieces into which a group is cut. It rounds to the nearest and not up, since each piece
/// computes the prompt again.
fn pieces(cost: usize, share: usize) -> usize {
    ((cost + share / 2) / share).max(1)
}

#[cfg(test)]
mod tests {
    use ferl_media::testing::StandIn;
    use ferl_media::{MediaStore, Source};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// From each group's prompt length and response lengths.
    fn rows(groups: &[(usize, Vec<usize>)]) -> Vec<Sequence> {
        let groups = groups.iter().zip(0..).flat_map(|((prompt, responses), id)| {
            responses
                .iter()
                .map(move |&len| Sequence::new(vec![id; *prompt].into(), vec![0; len].into()))
        });
        groups.collect()
    }

    fn shares(groups: &[(usize, Vec<usize>)], replicas: usize) -> Vec<Vec<usize>> {
        let rows = rows(groups);
        balance(&Vec::from_iter(&rows), replicas, Costs::default(), &ItemTable::default()).unwrap()
    }

    #[test]
    fn an_image_counts_once_for_its_group() {
        let image = MediaStore::new(Box::new(StandIn::default())).add(&Source::image("ab".into()));
        let (image, mut items) = (image.unwrap(), ItemTable::default());
        items.insert(image.item().clone());
        let mut rows = rows(&[(2, vec![1, 1]), (2, vec![4]), (2, vec![3]), (2, vec![3])]);
        rows[..2].iter_mut().for_each(|row| row.prompt = image.ids.clone().collect());
        let shares = |tower| {
            balance(&Vec::from_iter(&rows), 2, Costs { tower, trains_tower: true }, &items).unwrap()
        };
        assert_eq!(shares(0.0), [vec![2, 0, 1], vec![3, 4]]);
        assert_eq!(shares(6.0), [vec![0, 1], vec![2, 3, 4]]);
    }

    #[test]
    fn tokens_count_and_not_rows() {
        let groups = [(2, vec![1, 1]), (2, vec![5, 5]), (2, vec![1, 1]), (2, vec![1, 1])];
        assert_eq!(shares(&groups, 2), [vec![2, 3], vec![0, 1, 4, 5, 6, 7]]);
    }

    #[test]
    fn one_group_is_split_rather_than_leave_a_replica_idle() {
        assert_eq!(shares(&[(2, vec![9; 4])], 2), [[0, 1], [2, 3]]);
        assert_eq!(shares(&[(2, vec![9])], 2), [vec![0], vec![]]);
        assert!(shares(&[], 2).iter().all(Vec::is_empty));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_row_goes_to_one_replica_and_loads_differ_by_a_group_at_most(
            groups in vec((1..30usize, vec(1..30usize, 1..5)), 1..12), replicas in 1..6usize,
        ) {
            let (rows, shares) = (rows(&groups), shares(&groups, replicas));
            let mut all = shares.concat();
            all.sort_unstable();
            prop_assert_eq!(all, Vec::from_iter(0..rows.len()));
            let loads = shares.iter().map(|share| {
                let groups = share.chunk_by(|&a, &b| rows[a].prompt == rows[b].prompt);
                groups.map(|group| rows[group[0]].prompt.len()).sum::<usize>()
                    + share.iter().map(|&row| rows[row].response.len()).sum::<usize>()
            });
            // Two pieces of one group may meet again, and then need its prompt only once.
            let largest = groups.iter().map(|(prompt, lens)| prompt * lens.len() + lens.iter().sum::<usize>()).max();
            prop_assert!(loads.clone().max().unwrap() - loads.min().unwrap() <= largest.unwrap());
        }
    }
}
