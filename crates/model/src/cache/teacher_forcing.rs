//! Runs given tokens through the cache as the sampler would, to compare with another forward pass.

use std::ops::Range;

use ferl_kernels::Span;
use tch::Tensor;

use super::{Cache, Reach};
use crate::input::Input;
use crate::model::Model;

struct Sequence {
    tokens: Vec<u32>,
    /// A block table for each cache group.
    tables: Vec<Vec<u32>>,
    /// The final hidden states of each pass so far.
    hidden: Vec<Tensor>,
}

/// The final hidden states [prompt + continuation, D] of each continuation of a prompt.
///
/// The prompt, which is not empty, is prefilled once, `chunk` tokens at a time. The continuations
/// then fork from it, and are decoded together.
pub fn paged_hidden_states(
    model: &Model,
    prompt: &[u32],
    continuations: &[&[u32]],
    chunk: usize,
) -> Vec<Tensor> {
    let (reaches, fork) = (Reach::groups(model.spec()), prompt.len());
    let longest = fork + continuations.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
    let table_len = |reach: Reach| reach.entries(longest).end;
    let cache = &mut Cache::new(&model.params, |reach| continuations.len() * table_len(reach));
    let mut sequences = Vec::from_iter(continuations.iter().enumerate().map(|(index, tokens)| {
        // The prompt's full blocks are those of the first sequence.
        let tables = reaches.iter().map(|&reach| {
            let first =
                |entry| if entry < reach.entry(fork) { 0 } else { index * table_len(reach) };
            (0..table_len(reach)).map(|entry| (first(entry) + entry) as u32).collect()
        });
        Sequence { tokens: [prompt, tokens].concat(), tables: tables.collect(), hidden: Vec::new() }
    }));

    let Some((first, others)) = sequences.split_first_mut() else { return Vec::new() };
    for start in (0..fork).step_by(chunk) {
        run(model, cache, vec![first], start..fork.min(start.saturating_add(chunk)));
    }
    for other in others {
        other.hidden.extend(first.hidden.iter().map(Tensor::shallow_clone));
        for (group, reach) in reaches.iter().enumerate() {
            for begun in reach.entry(fork)..reach.entries(fork).end {
                cache.copy_block(group, first.tables[group][begun], other.tables[group][begun]);
            }
        }
    }
    for position in fork..longest {
        let unfinished = sequences.iter_mut().filter(|it| position < it.tokens.len());
        run(model, cache, unfinished.collect(), position..position + 1);
    }
    sequences.iter().map(|sequence| Tensor::cat(&sequence.hidden, 0)).collect()
}

/// One pass over the same `positions` of each sequence.
fn run(model: &Model, cache: &mut Cache, sequences: Vec<&mut Sequence>, positions: Range<usize>) {
    let mut input = Input::default();
    for sequence in &sequences {
        input.tokens.extend(&sequence.tokens[positions.clone()]);
        input.positions.extend(positions.clone().map(|position| position as u32));
    }
    input.outputs.extend(0..input.tokens.len() as u32);
    let spans = Vec::from_iter((0..cache.group_count()).map(|group| {
        let tables = sequences.iter().map(|sequence| &sequence.tables[group]);
        Vec::from_iter(tables.map(|blocks| Span { positions: positions.clone(), blocks }))
    }));
    let hidden = model.forward(&input.upload(model.options().1), &mut cache.pass(&spans));
    for (sequence, rows) in sequences.into_iter().zip(hidden.split(positions.len() as i64, 0)) {
        sequence.hidden.push(rows);
    }
}
