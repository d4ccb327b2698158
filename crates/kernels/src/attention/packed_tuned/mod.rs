//! Packed attention on the CPU: a few queries at a time, against keys that are packed once a pass.
//!
//! At usual lengths attention is a twentieth of a pass's arithmetic, so bf16 is simply widened to
//! f32 first.

mod tile;

use tch::{Kind, Tensor};

use self::tile::{QueryTile, Sums, operands};
use super::softmax::softmax_backward;
use crate::cpu::{Isa, Mat, MatMut, Store, convert, for_each, in_runs, with_scratch};
use crate::types::{Heads, Segment};

/// About how many tasks a backward pass has. The number decides the rounding, so it must not depend
/// on the thread count.
const BACKWARD_TASKS: usize = 32;

pub fn forward(isa: Isa, qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
    let (kind, qkv) = (qkv.kind(), qkv.to_kind(Kind::Float));
    let mut output =
        ferl_tensor::empty([qkv.size()[0], heads.query_width() as i64], tch::kind::FLOAT_CPU);
    let (qkv, tiles) = (Mat::of(&qkv), QueryTile::all(isa, heads, segments));
    let operands = operands(isa, qkv, heads);
    let (keys, values) = operands.split_at(heads.key_value);
    let mut rest = MatMut::of(&mut output);
    let mut tasks = Vec::new();
    for head in 0..heads.key_value {
        let mut y = rest.take_cols(heads.group_width());
        tasks.extend(tiles.iter().map(|tile| (head, tile, y.take_rows(tile.tokens.len()))));
    }
    in_runs(&mut tasks, |tasks| {
        for (head, tile, y) in tasks {
            with_scratch(tile.scores_len() + 2 * tile.stacked_len(), |mut scratch| {
                let mut weights = tile.scores(&mut scratch);
                let q = tile.stack(&mut scratch, qkv.cols(heads.group_columns(*head)));
                tile.weights(&mut weights, q, &keys[*head]);
                tile.mix(y, weights.view(), &values[*head], scratch);
            });
        }
    });
    output.to_kind(kind)
}

pub fn backward(
    isa: Isa,
    d_y: &Tensor,
    qkv: &Tensor,
    heads: Heads,
    segments: &[Segment],
) -> Tensor {
    let (kind, [d_y, qkv]) = (qkv.kind(), [d_y, qkv].map(|x| x.to_kind(Kind::Float)));
    let mut d_qkv = qkv.empty_like();
    let (d_y, qkv, tiles) = (Mat::of(&d_y), Mat::of(&qkv), QueryTile::all(isa, heads, segments));
    let operands = operands(isa, qkv, heads);
    let (keys, values) = operands.split_at(heads.key_value);
    let shares = shares(&tiles, BACKWARD_TASKS.div_ceil(heads.key_value));
    // Each task sums its own key and value gradients, so that no two threads share a sum.
    let mut sums: Vec<Vec<Option<[Sums; 2]>>> =
        keys.iter().map(|_| shares.iter().map(|_| None).collect()).collect();
    let (mut rest, mut tasks) = (MatMut::of(&mut d_qkv), Vec::new());
    for (head, sums) in sums.iter_mut().enumerate() {
        let mut d_q = rest.take_cols(heads.group_width());
        for (&tiles, sums) in shares.iter().zip(sums) {
            let tokens = tiles.iter().map(|tile| tile.tokens.len()).sum();
            tasks.push((head, tiles, d_q.take_rows(tokens), sums));
        }
    }
    for_each(tasks, |(head, tiles, mut d_q, sums)| {
        let [d_k, d_v] = sums.insert([(); 2].map(|()| Sums::new(tiles, heads.width)));
        for tile in tiles {
            with_scratch(2 * tile.scores_len() + 3 * tile.stacked_len(), |mut scratch| {
                let [mut weights, mut d_scores] = [(); 2].map(|()| tile.scores(&mut scratch));
                let [q, d_y] =
                    [qkv, d_y].map(|x| tile.stack(&mut scratch, x.cols(heads.group_columns(head))));
                tile.weights(&mut weights, q, &keys[head]);
                tile.score(&mut d_scores, d_y, &values[head]);
                let (mut seen, scale) = (d_scores.cols(0..tile.keys), heads.scale() as f32);
                softmax_backward(isa, &mut seen, weights.view().cols(0..tile.keys), scale);
                let d_q = &mut d_q.take_rows(tile.tokens.len());
                tile.mix(d_q, d_scores.view(), &keys[head], scratch);
                tile.spread(d_k, d_scores.view(), q);
                tile.spread(d_v, weights.view(), d_y);
            });
        }
    });
    let parts = [0, 1].into_iter().flat_map(|part| sums.iter().map(move |sums| (part, sums)));
    let totals: Vec<_> = parts.map(|part| (part, rest.take_cols(heads.width))).collect();
    for_each(totals, |((part, sums), mut total)| {
        (0..qkv.height()).for_each(|row| total.row(row).fill(0.0));
        for (tokens, sums) in sums.iter().flatten().flat_map(|sums| &sums[part].ranges) {
            convert(isa, total.rows(tokens.clone()), sums.view(), Store::Add);
        }
    });
    d_qkv.to_kind(kind)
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
