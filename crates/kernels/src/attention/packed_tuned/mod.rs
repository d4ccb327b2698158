//! Packed attention on the CPU: a few queries at a time, against keys that are packed once a pass.
//!
//! At usual lengths attention is a twentieth of a pass's arithmetic, so bf16 is simply widened to
//! f32 first.

mod tile;

use tch::{Device, Kind, Tensor};

pub use self::tile::Mask;
use self::tile::{QueryTile, Sums, operands};
use crate::cpu::{Isa, Mat, MatMut, Store, convert, for_each, in_runs, with_scratch};
use crate::types::Heads;

/// About how many tasks a backward pass has. The number decides the rounding, so it must not depend
/// on the thread count.
const BACKWARD_TASKS: usize = 32;

pub fn forward(isa: Isa, qkv: &Tensor, sinks: Option<&Tensor>, heads: Heads, mask: Mask) -> Tensor {
    let (kind, qkv) = (qkv.kind(), qkv.to_kind(Kind::Float));
    let mut output =
        ferl_tensor::empty([qkv.size()[0], heads.output_width() as i64], tch::kind::FLOAT_CPU);
    let (qkv, tiles) = (Mat::of(&qkv), QueryTile::all(isa, heads, mask));
    let (operands, softmax) = (operands(isa, qkv, heads), mask.softmax(isa, heads, sinks));
    let (keys, values) = operands.split_at(heads.key_value);
    let mut rest = MatMut::of(&mut output);
    let mut tasks = Vec::new();
    for head in 0..heads.key_value {
        let mut y = rest.take_cols(heads.group() * heads.value_width);
        tasks.extend(tiles.iter().map(|tile| (head, tile, y.take_rows(tile.tokens.len()))));
    }
    in_runs(&mut tasks, |tasks| {
        for (head, tile, y) in tasks {
            with_scratch(tile.scores_len() + 2 * tile.stacked_len(), |mut scratch| {
                let mut weights = tile.scores(&mut scratch);
                let q = tile.stack(&mut scratch, qkv, *head, heads.width);
                tile.score(&mut weights, q, &keys[*head]);
                softmax[*head].forward(&mut weights, tile.keys);
                tile.mix(y, weights.view(), &values[*head], scratch);
            });
        }
    });
    output.to_kind(kind)
}

/// The gradients that one task sums for itself, so that no two threads share a sum.
struct Partial {
    keys_and_values: [Sums; 2],
    /// One for each query head of the task's group.
    sinks: Vec<f32>,
}

pub fn backward(
    isa: Isa,
    d_y: &Tensor,
    qkv: &Tensor,
    sinks: Option<&Tensor>,
    heads: Heads,
    mask: Mask,
) -> (Tensor, Option<Tensor>) {
    let (kind, [d_y, qkv]) = (qkv.kind(), [d_y, qkv].map(|x| x.to_kind(Kind::Float)));
    let mut d_qkv = qkv.empty_like();
    let (d_y, qkv, tiles) = (Mat::of(&d_y), Mat::of(&qkv), QueryTile::all(isa, heads, mask));
    let (operands, softmax) = (operands(isa, qkv, heads), mask.softmax(isa, heads, sinks));
    let (keys, values) = operands.split_at(heads.key_value);
    let shares = shares(&tiles, BACKWARD_TASKS.div_ceil(heads.key_value));
    let mut partials: Vec<Vec<Option<Partial>>> =
        keys.iter().map(|_| shares.iter().map(|_| None).collect()).collect();
    let (mut rest, mut tasks) = (MatMut::of(&mut d_qkv), Vec::new());
    for (head, partials) in partials.iter_mut().enumerate() {
        let mut d_q = rest.take_cols(heads.group() * heads.width);
        for (&tiles, partial) in shares.iter().zip(partials) {
            let tokens = tiles.iter().map(|tile| tile.tokens.len()).sum();
            tasks.push((head, tiles, d_q.take_rows(tokens), partial));
        }
    }
    for_each(tasks, |(head, tiles, mut d_q, partial)| {
        let Partial { keys_and_values: [d_k, d_v], sinks: d_sinks } = partial.insert(Partial {
            keys_and_values: [heads.width, heads.value_width].map(|width| Sums::new(tiles, width)),
            sinks: vec![0.0; heads.group()],
        });
        for tile in tiles {
            with_scratch(2 * tile.scores_len() + 3 * tile.stacked_len(), |mut scratch| {
                let [mut weights, mut d_scores] = [(); 2].map(|()| tile.scores(&mut scratch));
                let q = tile.stack(&mut scratch, qkv, head, heads.width);
                let d_y = tile.stack(&mut scratch, d_y, head, heads.value_width);
                tile.score(&mut weights, q, &keys[head]);
                tile.score(&mut d_scores, d_y, &values[head]);
                softmax[head].backward(&mut weights, &mut d_scores, tile.keys, d_sinks);
                let d_q = &mut d_q.take_rows(tile.tokens.len());
                tile.mix(d_q, d_scores.view(), &keys[head], scratch);
                tile.spread(d_k, d_scores.view(), q);
                tile.spread(d_v, weights.view(), d_y);
            });
        }
    });
    add_up_keys_and_values(isa, rest, &partials, heads);
    (d_qkv.to_kind(kind), sinks.map(|_| add_up_sinks(&partials, heads)))
}

/// Fills `d_kv` [T, G d + G e] from the tasks of each key/value head.
fn add_up_keys_and_values(
    isa: Isa,
    mut d_kv: MatMut,
    partials: &[Vec<Option<Partial>>],
    heads: Heads,
) {
    let mut totals = Vec::new();
    for (part, width) in [heads.width, heads.value_width].into_iter().enumerate() {
        totals.extend(partials.iter().map(|partials| (part, partials, d_kv.take_cols(width))));
    }
    for_each(totals, |(part, partials, mut total)| {
        (0..total.view().height()).for_each(|row| total.row(row).fill(0.0));
        for partial in partials.iter().flatten() {
            for (tokens, sums) in &partial.keys_and_values[part].ranges {
                convert(isa, total.rows(tokens.clone()), sums.view(), Store::Add);
            }
        }
    });
}

fn add_up_sinks(partials: &[Vec<Option<Partial>>], heads: Heads) -> Tensor {
    let total = |head: usize| -> f32 {
        let tasks = partials[head / heads.group()].iter().flatten();
        tasks.map(|partial| partial.sinks[head % heads.group()]).sum()
    };
    ferl_tensor::vector(&Vec::from_iter((0..heads.query).map(total)), Device::Cpu)
}

/// Cuts `tiles` into at most `count` slices with about as many scores each.
fn shares(tiles: &[QueryTile], count: usize) -> Vec<&[QueryTile]> {
    let scores = |tile: &QueryTile| tile.tokens.len() * tile.keys;
    let share = tiles.iter().map(scores).sum::<usize>().div_ceil(count);
    let mut done = 0;
    let ends_a_share = |tile: &QueryTile| {
        let before = done;
        done += scores(tile);
        before / share < done / share
    };
    tiles.split_inclusive(ends_a_share).collect()
}
