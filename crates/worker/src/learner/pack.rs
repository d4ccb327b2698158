//! Packs sequences into micro-batches without padding, as a tree: a common prefix is computed once.

use std::collections::HashMap;
use std::ops::Range;

use ferl_base::{Error, Result};
use ferl_kernels::Segment;
use ferl_media::is_visual;
use ferl_model::{Input, Model, RowShare};
use ferl_protocol::{PassLimits, Sequence};

use crate::visual::{Encoder, VisualRows};

/// One packed micro-batch. Its outputs are those of each scored token of each sequence in turn.
#[derive(Default)]
pub struct Pack<'a> {
    pub input: Input,
    pub segments: Vec<Segment>,
    /// For each segment, the part of a sequence that it belongs to.
    pub sources: Vec<&'a Sequence>,
    /// For each row, the number of sequences that share it.
    pub multiplicities: Vec<f32>,
    /// The token that each output predicts.
    pub targets: Vec<u32>,
    /// Each sequence's range of outputs.
    pub responses: Vec<Range<usize>>,
    /// The prefix tree: a token's row, keyed by the row of the token before it and by its own key.
    children: HashMap<(Option<u32>, RowKey<'a>), u32>,
}

/// What two inputs must agree in to share a row: the token, and any routes that are replayed. Those
/// may differ where different versions of the weights sampled.
type RowKey<'a> = (u32, &'a [i16]);

fn row_keys(sequence: &Sequence) -> impl Iterator<Item = RowKey<'_>> {
    sequence.inputs().enumerate().map(|(index, token)| (token, sequence.routes.replayed(index)))
}

/// The most rows that a sequence adds to those of its prompt.
fn beyond_prompt(sequence: &Sequence) -> usize {
    let further = sequence.parts().zip(&sequence.further).map(|(before, part)| {
        let shared = row_keys(before).zip(row_keys(part)).take_while(|(a, b)| a == b).count();
        part.inputs().count() - shared
    });
    sequence.response.len() - 1 + further.sum::<usize>()
}

/// The most rows that sequences of one prompt take in one pack.
pub fn rows_of_group(group: &[&Sequence]) -> usize {
    group[0].prompt.len() + group.iter().map(|sequence| beyond_prompt(sequence)).sum::<usize>()
}

/// The runs of sequences that have one prompt, and replay the same routes in it.
pub fn groups<'a, 'b>(sequences: &'a [&'b Sequence]) -> impl Iterator<Item = &'a [&'b Sequence]> {
    sequences.chunk_by(|a, b| {
        let is_alike = |index| a.routes.replayed(index) == b.routes.replayed(index);
        a.prompt == b.prompt && (!a.routes.is_replayed || (0..a.prompt.len()).all(is_alike))
    })
}

impl<'a> Pack<'a> {
    /// What a replica runs when it must join its peers' pass but has no micro-batch left: one token
    /// that belongs to no sequence.
    pub fn idle() -> Self {
        Self {
            input: Input { tokens: vec![0], positions: vec![0], outputs: vec![0] },
            segments: vec![Segment { rows: 0..1, prefix: Vec::new() }],
            multiplicities: vec![0.0],
            targets: vec![0],
            ..Self::default()
        }
    }

    pub fn is_idle(&self) -> bool {
        self.responses.is_empty()
    }

    /// This context worker's rows.
    pub fn row_share(&self, model: &Model) -> RowShare {
        RowShare::new(model.process_groups(), self.input.tokens.len())
    }

    /// Those of this worker's rows that show images. `None` if the whole pack is text.
    pub fn visual_rows(&self, model: &Model, encoder: &Encoder) -> Result<Option<VisualRows>> {
        if self.targets.iter().copied().any(is_visual) {
            return Err(Error::internal("images", "a visual token was to be predicted"));
        }
        if !self.input.tokens.iter().copied().any(is_visual) {
            return Ok(None);
        }
        let placements = self.sources.iter().map(|sequence| encoder.place(sequence.inputs()));
        let placements = placements.collect::<Result<Vec<_>>>()?;
        let indices = self.segments.iter().map(|Segment { rows, .. }| {
            let first = self.input.positions[rows.start] as usize;
            first..first + rows.len()
        });
        let all = VisualRows::new(placements.iter().zip(indices));
        Ok(all.map(|all| all.within(self.row_share(model).computed())))
    }

    /// The rows that already hold the start of `sequence`.
    fn shared_rows(&self, sequence: &Sequence) -> Vec<u32> {
        let mut parent = None;
        let rows = row_keys(sequence).map_while(|key| {
            parent = self.children.get(&(parent, key)).copied();
            parent
        });
        rows.collect()
    }

    /// Whether to add `next`: a whole group, or if `is_mid_group` one more sequence of the last.
    fn has_room_for(&self, next: &[&Sequence], is_mid_group: bool, limits: PassLimits) -> bool {
        if self.responses.is_empty() {
            return true;
        }
        let shared = self.shared_rows(next[0]).len().min(next[0].prompt.len());
        let is_long = shared >= PassLimits::LONG_PREFIX;
        // The pack may turn out smaller, where responses begin alike.
        let tokens = self.input.tokens.len() + rows_of_group(next) - shared;
        let sequences = self.responses.len() + next.len();
        let is_few = sequences <= limits.asked_sequences.unwrap_or(usize::MAX);
        // Groups share a long prefix if it is a system prompt, or a reward model's question.
        let preferred = limits.preferred_tokens.max(if is_long { 4 * shared } else { 0 });
        tokens <= limits.tokens_with_prefix(shared)
            && if is_mid_group { is_few || is_long } else { is_few && tokens <= preferred }
    }

    fn add(&mut self, sequence: &'a Sequence) {
        let first_output = self.targets.len();
        sequence.parts().for_each(|part| self.add_part(part));
        self.responses.push(first_output..self.targets.len());
    }

    fn add_part(&mut self, sequence: &'a Sequence) {
        let mut rows = self.shared_rows(sequence);
        let prefix = rows.chunk_by(|row, next| row + 1 == *next);
        let prefix = prefix.map(|run| run[0] as usize..run[0] as usize + run.len()).collect();
        let first_new = self.input.tokens.len();
        for key @ (token, _) in row_keys(sequence).skip(rows.len()) {
            let row = self.input.tokens.len() as u32;
            self.children.insert((rows.last().copied(), key), row);
            self.input.tokens.push(token);
            self.input.positions.push(rows.len() as u32);
            rows.push(row);
        }
        if self.input.tokens.len() > first_new {
            self.segments.push(Segment { rows: first_new..self.input.tokens.len(), prefix });
            self.sources.push(sequence);
        }
        self.multiplicities.resize(self.input.tokens.len(), 0.0);
        rows.iter().for_each(|&row| self.multiplicities[row as usize] += 1.0);
        for place in sequence.scored() {
            self.targets.push(sequence.response[place]);
            self.input.outputs.push(rows[sequence.prompt.len() - 1 + place]);
        }
    }
}

/// Cuts `sequences`, in order, into packs: between groups where the limits allow.
pub fn packs<'a>(sequences: &[&'a Sequence], limits: PassLimits) -> impl Iterator<Item = Pack<'a>> {
    let mut rest = sequences;
    std::iter::from_fn(move || {
        let mut pack = Pack::default();
        while let Some(group) = groups(rest).next() {
            if !pack.has_room_for(group, false, limits) {
                break;
            }
            for sequence in group {
                if !pack.has_room_for(&[sequence], true, limits) {
                    return Some(pack);
                }
                pack.add(sequence);
                rest = &rest[1..];
            }
        }
        (!pack.responses.is_empty()).then_some(pack)
    })
}

#[cfg(test)]
mod tests {
    use ferl_protocol::Routes;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn sequence(prompt: &[u32], response: &[u32]) -> Sequence {
        Sequence::new(prompt.into(), response.into())
    }

    /// The tokens that a row attends to, itself included.
    fn context(pack: &Pack, row: usize) -> Vec<u32> {
        let segment = pack.segments.iter().find(|segment| segment.rows.contains(&row)).unwrap();
        let rows = segment.prefix.iter().cloned().flatten().chain(segment.rows.start..=row);
        rows.map(|row| pack.input.tokens[row]).collect()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_output_sees_exactly_its_own_history(
            groups in vec((vec(0..2u32, 1..6), vec(vec(0..2u32, 1..6), 1..5)), 1..6),
            preferred_tokens in 1..40usize, max_tokens in 1..40usize, max_sequences in proptest::option::of(1..6usize),
        ) {
            let owned: Vec<_> = groups.iter().flat_map(|(p, responses)| responses.iter().map(|r| sequence(p, r))).collect();
            let sequences: Vec<_> = owned.iter().collect();
            let mut expected = owned.iter();
            for pack in packs(&sequences, PassLimits { preferred_tokens, max_tokens, asked_sequences: max_sequences, ..PassLimits::NONE }) {
                prop_assert!(pack.input.tokens.len() <= max_tokens || pack.responses.len() == 1);
                prop_assert!(pack.responses.len() <= max_sequences.unwrap_or(usize::MAX));
                for (outputs, sequence) in pack.responses.iter().zip(&mut expected) {
                    prop_assert_eq!(&pack.targets[outputs.clone()], &*sequence.response);
                    for (t, &row) in pack.input.outputs[outputs.clone()].iter().enumerate() {
                        let history = [&*sequence.prompt, &sequence.response[..t]].concat();
                        prop_assert_eq!(pack.input.positions[row as usize] as usize + 1, history.len());
                        prop_assert_eq!(context(&pack, row as usize), history);
                    }
                }
            }
            prop_assert!(expected.next().is_none());
        }
    }

    #[test]
    fn an_episode_is_one_response_with_outputs_for_its_own_tokens_only() {
        let episode = Sequence {
            unscored: vec![1..3, 4..5],
            further: vec![sequence(&[1, 2, 3, 9], &[7, 0])],
            ..sequence(&[1, 2], &[3, 4, 5, 6, 8, 0])
        };
        let limits = PassLimits { preferred_tokens: 1, max_tokens: 1, ..PassLimits::NONE };
        let all: Vec<_> = packs(&[&episode], limits).collect();
        let [pack] = &all[..] else { panic!("an episode is never split") };
        assert_eq!(pack.input.tokens.len(), rows_of_group(&[&episode]));
        assert_eq!((pack.responses.len(), &pack.targets[..]), (1, &[3, 6, 0, 7, 0][..]));
        let histories: [&[u32]; 5] =
            [&[1, 2], &[1, 2, 3, 4, 5], &[1, 2, 3, 4, 5, 6, 8], &[1, 2, 3, 9], &[1, 2, 3, 9, 7]];
        assert!(pack.input.outputs.iter().map(|&row| context(pack, row as usize)).eq(histories));
    }

    #[test]
    fn a_group_stays_whole_and_its_prompt_appears_once() {
        let owned = [
            sequence(&[1, 2, 3], &[4, 5, 0]),
            sequence(&[1, 2, 3], &[6, 7, 0]),
            sequence(&[1, 2, 9], &[4, 5, 0]),
            sequence(&[1, 2, 9], &[6, 7, 0]),
        ];
        let sizes = |preferred_tokens| {
            let limits = PassLimits { preferred_tokens, ..PassLimits::NONE };
            packs(&owned.each_ref(), limits).map(|pack| pack.input.tokens.len()).collect::<Vec<_>>()
        };
        assert_eq!(sizes(4), [7, 7]);
        assert_eq!(sizes(12), [12]);
    }

    #[test]
    fn rows_are_shared_only_as_far_as_replayed_routes_agree() {
        for (is_replayed, expected) in [(true, 4 + 1 + 3), (false, 4)] {
            let owned = [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]].map(|experts| Sequence {
                routes: Routes { experts: experts.into(), width: 1, is_replayed },
                ..sequence(&[1, 2, 3], &[4, 0])
            });
            let sequences = owned.each_ref();
            let sizes = packs(&sequences, PassLimits::NONE).map(|pack| pack.input.tokens.len());
            assert!(sizes.eq([expected]));
            assert!(groups(&sequences).map(rows_of_group).sum::<usize>() >= expected);
        }
    }

    #[test]
    fn only_memory_splits_a_group_with_a_long_prompt() {
        let sizes = |prompt: usize, response: usize, limits| {
            let owned =
                Vec::from_iter((1..=8).map(|n| sequence(&vec![0; prompt], &vec![n; response + 1])));
            let limits = PassLimits { preferred_tokens: 2048, ..limits };
            Vec::from_iter(
                packs(&Vec::from_iter(&owned), limits).map(|pack| pack.input.tokens.len()),
            )
        };
        let asked_sequences = PassLimits { asked_sequences: Some(4), ..PassLimits::NONE };
        let asked_tokens = PassLimits { asked_tokens: Some(8192), ..PassLimits::NONE };
        assert_eq!(sizes(8300, 10, PassLimits::NONE), [8380]);
        assert_eq!(sizes(100, 4000, PassLimits::NONE), [32_100]);
        assert_eq!(sizes(8300, 4000, asked_sequences), [40_300]);
        assert_eq!(sizes(8300, 10, asked_tokens), [8380]);

        assert_eq!(sizes(100, 10, asked_sequences), [140; 2]);
        assert_eq!(sizes(8300, 2000, asked_tokens), [16_300; 2]);
        assert_eq!(sizes(8300, 10, PassLimits { max_tokens: 8340, ..asked_tokens }), [8340; 2]);
    }

    #[test]
    fn a_reward_models_texts_share_their_long_question() {
        let text = |n| [vec![0; 8300], vec![n; 10]].concat();
        let owned = Vec::from_iter((1..=8).map(|n| sequence(&text(n), &[0])));
        let limits = PassLimits { preferred_tokens: 2048, ..PassLimits::NONE };
        let sequences = Vec::from_iter(&owned);
        assert!(packs(&sequences, limits).map(|pack| pack.input.tokens.len()).eq([8380]));
    }
}
