//! The exact tokens of an episode, and which of them the model sampled.

use std::sync::Arc;

use ferl_media::Lease;
use ferl_protocol::{Sequence, TokenData};

/// A run of turns in which each prompt extends the previous turn's prompt and response.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TokenPath {
    pub prompt: Arc<[u32]>,
    pub response: Vec<u32>,
    /// The columns of `response`. Its mask is true where the model sampled the token. Any other
    /// token has the version of the sampled one before it, or else that of the first.
    pub data: TokenData,
    /// The number of its last turn. Turns are numbered in the order in which they begin.
    pub(crate) last_turn: usize,
}

impl TokenPath {
    pub(crate) fn tokens(&self) -> impl Iterator<Item = &u32> {
        self.prompt.iter().chain(&self.response)
    }

    fn len(&self) -> usize {
        self.prompt.len() + self.response.len()
    }

    /// How many tokens `ids` has in common with the start of the path.
    fn shares(&self, ids: &[u32]) -> usize {
        common_start(&[&self.prompt, &self.response], ids)
    }

    /// The positions in the response of the sampled tokens.
    fn sampled(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.response.len()).filter(|&position| self.data.mask[position])
    }

    pub fn sampled_length(&self) -> usize {
        self.sampled().count()
    }

    /// The learner's input for this path alone.
    pub fn sequence(&self) -> Sequence {
        let runs = self.data.mask.chunk_by(|a, b| a == b).scan(0, |end, run| {
            *end += run.len();
            Some((!run[0]).then_some(*end - run.len()..*end))
        });
        let whole = Sequence::new(self.prompt.clone(), self.response.as_slice().into());
        Sequence { unscored: runs.flatten().collect(), ..whole }
    }
}

/// How many tokens `ids` has in common with the start of `pieces`, laid end to end.
pub(crate) fn common_start(pieces: &[&[u32]], ids: &[u32]) -> usize {
    // Slices are compared many tokens at a time.
    const BLOCK: usize = 1024;
    let mut same = 0;
    for block in pieces.iter().flat_map(|piece| piece.chunks(BLOCK)) {
        if !ids[same..].starts_with(block) {
            return same + block.iter().zip(&ids[same..]).take_while(|(a, b)| a == b).count();
        }
        same += block.len();
    }
    same
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trajectory {
    /// In the order of their last turns, so that the score goes to the episode's last token.
    /// Empty if the episode failed before the model spoke.
    pub paths: Vec<TokenPath>,
    /// The images and videos in the turns' prompts, each once. An episode of a single turn leaves
    /// them to its `Prompt`.
    pub media: Vec<Lease>,
    /// The earliest turn and its prompt.
    opening: Option<(usize, Arc<[u32]>)>,
    /// For each sampled token, the entropy of its distribution.
    pub entropies: Vec<f32>,
    /// The number of tokens after the first prompt. Tokens that paths share count once.
    pub length: usize,
    /// How many of the next prompt's unshared tokens are in `length` already.
    repeated: usize,
    /// Whether a limit on length ended it.
    pub is_cut_off: bool,
}

impl Trajectory {
    /// One that has its first prompt and no paths yet.
    pub(crate) fn opened_by(prompt: Arc<[u32]>) -> Self {
        Self { opening: Some((0, prompt)), ..Self::default() }
    }

    /// How many tokens `prompt` would add to `length`.
    pub(crate) fn new_tokens(&self, prompt: &[u32]) -> usize {
        let known = self.paths.iter().map(|path| path.shares(prompt)).max();
        known.map_or(0, |known| prompt.len() - known).saturating_sub(self.repeated)
    }

    /// Notes that the next prompt begins with `context`, which shows earlier turns again.
    pub(crate) fn repeat(&mut self, context: &[u32]) {
        self.repeated += self.new_tokens(context);
    }

    /// Joins a turn to the path that its prompt extends, or else begins another. Turns that were
    /// under way at once may be added in any order.
    pub(crate) fn add(
        &mut self,
        turn: usize,
        prompt: &Arc<[u32]>,
        tokens: &[u32],
        data: &TokenData,
    ) {
        self.length += self.new_tokens(prompt) + tokens.len();
        self.repeated = 0;
        if self.opening.as_ref().is_none_or(|(earliest, _)| turn < *earliest)
            && let Some((_, later)) = self.opening.replace((turn, prompt.clone()))
        {
            self.length = self.length + later.len() - prompt.len();
        }
        let is_extended = |path: &TokenPath| path.shares(prompt) == path.len();
        let index = self.paths.iter().rposition(is_extended).unwrap_or_else(|| {
            self.paths.push(TokenPath { prompt: prompt.clone(), ..TokenPath::default() });
            self.paths.len() - 1
        });
        let path = &mut self.paths[index];
        path.response.extend(&prompt[path.len()..]);
        if let Some(&last) = path.data.weight_versions.last() {
            path.data.weight_versions.resize(path.response.len(), last);
        }
        path.data.pad_to(path.response.len());
        path.response.extend(tokens);
        path.data.extend_from(data, 0..tokens.len());
        path.last_turn = turn;
        self.paths.sort_by_key(|path| path.last_turn);
    }

    pub(crate) fn lease(&mut self, items: Vec<Lease>) {
        for item in items {
            if !self.media.contains(&item) {
                self.media.push(item);
            }
        }
    }

    /// Replaces all turns by the tokens that a custom loop returned.
    pub(crate) fn replace(&mut self, path: TokenPath) {
        (self.opening, self.length) = (Some((0, path.prompt.clone())), path.response.len());
        self.paths = Vec::from_iter(path.data.mask.contains(&true).then_some(path));
    }

    pub fn first_prompt(&self) -> Option<&[u32]> {
        self.opening.as_ref().map(|(_, prompt)| &prompt[..])
    }

    /// The columns of a `response` that a custom loop put together. A token in `mask` gets what was
    /// recorded when it was sampled after exactly the same prefix, or else a log-prob of NaN. If
    /// none was, their version is the episode's oldest, and there is none if it has had no turn.
    pub(crate) fn recall(&self, prompt: &[u32], response: &[u32], mask: &[bool]) -> TokenData {
        let (whole, mut found) = ([prompt, response].concat(), vec![None; response.len()]);
        for path in &self.paths {
            let same = prompt.len()..path.shares(&whole);
            for position in
                path.sampled().filter(|position| same.contains(&(path.prompt.len() + position)))
            {
                found[path.prompt.len() + position - prompt.len()] = Some((&path.data, position));
            }
        }
        let (unsampled, mut data) = (TokenData::sampled(&[f32::NAN]), TokenData::default());
        let mut versions = Vec::new();
        for (token, (found, &is_own)) in found.into_iter().zip(mask).enumerate() {
            let (source, position) = found.unwrap_or((&unsampled, 0));
            versions.push(source.weight_versions.get(position).copied());
            match is_own {
                true => data.extend_from(source, position..position + 1),
                false => data.pad_to(token + 1),
            }
        }
        let oldest = self.paths.iter().flat_map(|path| &path.data.weight_versions).min();
        let mut last = versions.iter().flatten().next().or(oldest).copied();
        let filled = versions.into_iter().map_while(|version| {
            last = version.or(last);
            last
        });
        TokenData { weight_versions: filled.collect(), ..data }
    }

    /// The first prompt, and the conversation after it as the last turn saw it.
    pub fn conversation(&self) -> (&[u32], Vec<u32>) {
        let (Some(first), Some(last)) = (self.first_prompt(), self.paths.last()) else {
            return (&[], Vec::new());
        };
        let start = common_start(&[&last.prompt], first);
        (first, last.tokens().skip(start).copied().collect())
    }

    /// The learner's input. It yields one output for each sampled token.
    pub fn sequence(&self) -> Sequence {
        let further = self.paths[1..].iter().map(TokenPath::sequence).collect();
        Sequence { further, ..self.paths[0].sequence() }
    }

    /// The columns of the sampled tokens alone. Their positions count all tokens of the paths'
    /// responses, laid end to end.
    pub fn sampled_tokens(&self) -> TokenData {
        let (mut sampled, mut start) = (TokenData::default(), 0);
        let (mut positions, mut turn_ends) = (Vec::new(), Vec::new());
        for path in &self.paths {
            sampled.extend_from(&path.data, path.sampled());
            positions.extend(path.sampled().map(|position| start + position));
            turn_ends.extend(path.sampled().map(|at| path.data.mask.get(at + 1) != Some(&true)));
            start += path.response.len();
        }
        TokenData { positions, turn_ends, ..sampled }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_that_extend_one_another_are_joined_and_others_branch_off() {
        let mut trajectory = Trajectory::default();
        trajectory.add(0, &[1, 2].into(), &[3, 4], &TokenData::sampled(&[-0.1, -0.2]));
        trajectory.add(1, &[1, 2, 3, 9].into(), &[8], &TokenData::sampled(&[-0.3]));
        trajectory.add(2, &[1, 2, 3, 4, 5, 6].into(), &[7], &TokenData::sampled(&[-0.4]));

        let Sequence { prompt, response, further, .. } = trajectory.sequence();
        assert_eq!((&*prompt, &*response), (&[1, 2, 3, 9][..], &[8][..]));
        let [Sequence { response, unscored, .. }] = &further[..] else { panic!("two paths") };
        assert_eq!((&**response, unscored.first()), (&[3, 4, 5, 6, 7][..], Some(&(2..4))));
        let sampled = TokenData::sampled(&[-0.3, -0.1, -0.2, -0.4]);
        assert_eq!(
            trajectory.sampled_tokens(),
            TokenData {
                positions: vec![0, 1, 2, 5],
                turn_ends: vec![true, false, true, true],
                ..sampled
            }
        );
        assert_eq!(trajectory.conversation(), (&[1, 2][..], vec![3, 4, 5, 6, 7]));
        assert_eq!(trajectory.length, 7);
        let recalled =
            trajectory.recall(&[1], &[2, 3, 9, 8, 4, 5], &[true, true, true, true, true, false]);
        let found = recalled.rollout_log_probs.iter().map(|&x| (!x.is_nan()).then_some(x as f32));
        assert!(found.eq([None, Some(-0.1), None, Some(-0.3), None, Some(0.0)]));
    }

    #[test]
    fn a_token_that_was_not_sampled_takes_the_version_before_it() {
        let sampled = |versions: [u64; 2]| TokenData {
            weight_versions: versions.into(),
            ..TokenData::sampled(&[-0.5; 2])
        };
        let mut trajectory = Trajectory::default();
        assert!(trajectory.recall(&[1], &[2], &[true]).weight_versions.is_empty());
        trajectory.add(0, &[1, 2].into(), &[3, 4], &sampled([4, 5]));
        trajectory.add(1, &[1, 2, 3, 4, 9].into(), &[6, 7], &sampled([7, 8]));
        assert_eq!(trajectory.paths[0].data.weight_versions, [4, 5, 5, 7, 8]);
        assert_eq!(trajectory.sampled_tokens().weight_versions, [4, 5, 7, 8]);

        let mask = [true, true, true, false, true, true];
        let versions =
            |prompt| trajectory.recall(prompt, &[2, 3, 4, 9, 6, 0], &mask).weight_versions;
        assert_eq!(versions(&[1]), [4, 4, 5, 5, 7, 7]);
        assert_eq!(versions(&[0]), [4; 6]);
    }

    #[test]
    fn it_does_not_matter_which_of_simultaneous_turns_ends_first() {
        let prompts: [&[u32]; 3] = [&[1, 2], &[1, 3, 4, 5, 6], &[1, 2]];
        let ended = |turns: [usize; 3]| {
            let mut trajectory = Trajectory::default();
            for turn in turns {
                trajectory.add(
                    turn,
                    &prompts[turn].into(),
                    &[7 + turn as u32],
                    &TokenData::sampled(&[-0.5]),
                );
            }
            trajectory
        };
        assert_eq!(ended([0, 1, 2]).length, 7);
        for turns in [[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            assert_eq!(ended(turns), ended([0, 1, 2]));
        }
    }
}
