//! Packed attention on the CPU: a few queries at a time, against keys that are packed once a pass.
//!
//! It is a twentieth of a pass's arithmetic at usual lengths, so bf16 is simply widened first.

mod piece;

use tch::{Kind, Tensor};

use self::piece::{Piece, Sums, operands};
use super::softmax::softmax_backward;
use crate::cpu::{Isa, Mat, MatMut, Store, convert, for_each, in_runs, with_scratch};
use crate::types::{Heads, Segment};

/// About how many tasks a backward pass has. It fixes the rounding, so the threads do not decide it.
const BACKWARD_TASKS: usize = 32;

pub fn forward(isa: Isa, qkv: &Tensor, heads: Heads, segments: &[Segment]) -> Tensor {
    let (kind, qkv) = (qkv.kind(), qkv.to_kind(Kind::Float));
    let mut output =
        ferl_tensor::empty([qkv.size()[0], heads.query_width() as i64], tch::kind::FLOAT_CPU);
    let (qkv, pieces) = (Mat::of(&qkv), Piece::all(isa, heads, segments));
    let operands = operands(isa, qkv, heads);
    let (keys, values) = operands.split_at(heads.key_value);
    let mut rest = MatMut::of(&mut output);
    let mut tasks = Vec::new();
    for head in 0..heads.key_value {
        let mut y = rest.take_cols(heads.group_width());
        tasks.extend(pieces.iter().map(|piece| (head, piece, y.take_rows(piece.tokens.len()))));
    }
    in_runs(&mut tasks, |tasks| {
        for (head, piece, y) in tasks {
            with_scratch(piece.scores_len() + 2 * piece.stacked_len(), |mut scratch| {
                let mut weights = piece.scores(&mut scratch);
                let q = piece.stack(&mut scratch, qkv.cols(heads.group_columns(*head)));
                piece.weights(&mut weights, q, &keys[*head]);
                piece.mix(y, weights.view(), &values[*head], scratch);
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
    let (d_y, qkv, pieces) = (Mat::of(&d_y), Mat::of(&qkv), Piece::all(isa, heads, segments));
    let operands = operands(isa, qkv, heads);
    let (keys, values) = operands.split_at(heads.key_value);
    let shares = shares(&pieces, BACKWARD_TASKS.div_ceil(heads.key_value));
    // Each task sums its own key and value gradients, so that no two threads share a sum.
    let mut sums: Vec<Vec<Option<[Sums; 2]>>> =
        keys.iter().map(|_| shares.iter().map(|_| None).collect()).collect();
    let (mut rest, mut tasks) = (MatMut::of(&mut d_qkv), Vec::new());
    for (head, sums) in sums.iter_mut().enumerate() {
        let mut d_q = rest.take_cols(heads.group_width());
        for (&pieces, sums) in shares.iter().zip(sums) {
            let tokens = pieces.iter().map(|piece| piece.tokens.len()).sum();
            tasks.push((head, pieces, d_q.take_rows(tokens), sums));
        }
    }
    for_each(tasks, |(head, pieces, mut d_q, sums)| {
        let [d_k, d_v] = sums.insert([(); 2].map(|()| Sums::new(pieces, heads.width)));
        for piece in pieces {
            with_scratch(2 * piece.scores_len() + 3 * piece.stacked_len(), |mut scratch| {
                let [mut weights, mut d_scores] = [(); 2].map(|()| piece.scores(&mut scratch));
                let [q, d_y] = [qkv, d_y]
                    .map(|x| piece.stack(&mut scratch, x.cols(heads.group_columns(head))));
                piece.weights(&mut weights, q, &keys[head]);
                piece.score(&mut d_scores, d_y, &values[head]);
                let (mut seen, scale) = (d_scores.cols(0..piece.keys), heads.scale() as f32);
                softmax_backward(isa, &mut seen, weights.view().cols(0..piece.keys), scale);
                let d_q = &mut d_q.take_rows(piece.tokens.len());
                piece.mix(d_q, d_scores.view(), &keys[head], scratch);
                piece.spread(d_k, d_scores.view(), q);
                piece.spread(d_v, weights.view(), d_y);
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

/// Cuts `pieces` into at most `count` slices with about as many scores each.
fn shares(pieces: &[Piece], count: usize) -> Vec<&[Piece]> {
    let scores = |piece: &Piece| piece.tokens.len() * piece.keys;
    let share = pieces.iter().map(scores).sum::<usize>().div_ceil(count);
    let mut done = 0;
    let ends_a_share = |piece: &Piece| {
        let before = done;
        done += scores(piece);
        before / share < done / share
    };
    pieces.split_inclusive(ends_a_share).collect()
}
