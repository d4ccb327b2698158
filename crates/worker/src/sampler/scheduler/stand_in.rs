//! A stand-in for a model on a device, which checks all that a pass reads from the cache.

use ferl_kernels::{BLOCK_TOKENS, Sampled, Span};
use ferl_model::Reach;
use ferl_protocol::Alternatives;

use super::{Batch, Sequence};
use crate::sampler::cache_manager::BlockCopy;

/// The hash of each prefix of `tokens`, from the empty one on.
pub fn hashes<'a>(tokens: impl Iterator<Item = &'a u32>) -> Vec<u32> {
    let mut hashes = vec![0u32];
    for token in tokens {
        hashes.push(hashes[hashes.len() - 1].wrapping_mul(31).wrapping_add(token + 1));
    }
    hashes
}

/// The next token, which depends on every token before it.
pub fn next_token(hashes: &[u32], uniform: f64) -> u32 {
    (hashes[hashes.len() - 1] % 1009 + (uniform * 1000.0) as u32) % 50
}

/// The first group holds the tokens themselves. A window holds, for each token, the hash of the
/// prefix that it ends, and a state that of all its tokens.
pub struct Device {
    groups: Vec<(Reach, Vec<[u32; BLOCK_TOKENS]>)>,
    last_drawn: Vec<u32>,
}

fn place<'a>(pool: &'a mut [[u32; BLOCK_TOKENS]], span: &Span, position: usize) -> &'a mut u32 {
    &mut pool[span.blocks[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS]
}

impl Device {
    pub fn new(pools: &[(Reach, usize)]) -> Self {
        let groups =
            pools.iter().map(|&(reach, len)| (reach, vec![[u32::MAX - 1; BLOCK_TOKENS]; len]));
        Self { groups: groups.collect(), last_drawn: Vec::new() }
    }

    pub fn execute(&mut self, Batch { copies, sequences }: Batch) -> Vec<(Sampled, Alternatives)> {
        for BlockCopy { group, from, to } in copies {
            let pool = &mut self.groups[group].1;
            pool[to as usize] = pool[from as usize];
        }
        // As under a graph, the decoding rows are computed when all others have been.
        let mut drawn = vec![Vec::new(); sequences.len()];
        for is_decoding in [false, true] {
            let part = sequences.iter().enumerate().filter(|it| it.1.is_decoding() == is_decoding);
            part.clone().for_each(|(_, sequence)| self.store_tokens(sequence));
            let part = Vec::from_iter(part.map(|(index, it)| (index, it, self.store_hashes(it))));
            for (index, sequence, hashes) in part {
                self.check_windows(sequence, &hashes);
                drawn[index].extend(sequence.draws().map(|it| next_token(&hashes, it.uniform)));
            }
        }
        self.last_drawn = drawn.concat();
        let sampled = |&token: &u32| (Sampled { token, ..Sampled::default() }, Vec::new());
        self.last_drawn.iter().map(sampled).collect()
    }

    fn store_tokens(&mut self, sequence: &Sequence) {
        let fed = sequence.fed_draw().map(|draw| self.last_drawn[draw]);
        let tokens = Vec::from_iter(sequence.known_tokens().iter().copied().chain(fed));
        assert_eq!(tokens.len(), sequence.planned.len());
        for (position, token) in sequence.planned.clone().zip(tokens) {
            *place(&mut self.groups[0].1, &sequence.span(0), position) = token;
        }
    }

    /// Advances the sequence's windows and state, and returns the hashes of what the first group has.
    fn store_hashes(&mut self, sequence: &Sequence) -> Vec<u32> {
        let (start, end) = (sequence.planned.start, sequence.planned.end);
        let blocks = sequence.span(0).blocks.iter();
        let hashes = hashes(blocks.flat_map(|&block| &self.groups[0].1[block as usize]).take(end));
        for (group, (reach, pool)) in self.groups.iter_mut().enumerate().skip(1) {
            let span = &sequence.span(group);
            if *reach == Reach::State {
                let state = std::mem::replace(place(pool, span, 0), hashes[end]);
                assert!(start == 0 || state == hashes[start], "another state at {start}");
            } else {
                (start..end)
                    .for_each(|position| *place(pool, span, position) = hashes[position + 1]);
            }
        }
        hashes
    }

    fn check_windows(&mut self, sequence: &Sequence, hashes: &[u32]) {
        for (group, (reach, pool)) in self.groups.iter_mut().enumerate() {
            let (Reach::Window(window), span) = (*reach, &sequence.span(group)) else { continue };
            for position in (span.positions.start + 1).saturating_sub(window)..span.positions.end {
                assert_eq!(*place(pool, span, position), hashes[position + 1], "at {position}");
            }
        }
    }
}
