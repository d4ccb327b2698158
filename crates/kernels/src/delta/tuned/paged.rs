//! The recurrence token by token, for prompts too, so that no result depends on where a prompt was
//! cut or on whether a token was decoded. A task is one key head of one sequence. Its state comes
//! from memory once, while the task before it computes, and then stays in the core's cache.

use std::ops::Range;

use tch::Tensor;

use super::CHUNK;
use super::head::Head;
use super::tokens::{Operands, Tokens};
use crate::cpu::{
    Element, Isa, Mat, MatMut, Matrix, Prefetcher, Store, in_runs, lanes, multiply_fetching,
    pieces, values_mut,
};
use crate::delta::weights::ByHead;
use crate::types::{DeltaHeads, Recurrence, StateSlots, StateSpan};

struct Task<'a, T> {
    head: &'a Head<'a, T>,
    rows: Range<usize>,
    is_new: bool,
    state: &'a mut [f32],
    y: MatMut<'a, T>,
}

pub fn forward<T: Element>(
    isa: Isa,
    spans: &[StateSpan],
    x: Recurrence,
    slots: &mut StateSlots,
    layer: usize,
) -> Tensor {
    let (shape, weights, mut output) = (x.heads, ByHead::new(&x), x.empty_output());
    let (heads, slot_len) = (Head::<T>::all(x, &weights), slots.states.stride()[0] as usize);
    let mut states = Vec::from_iter(values_mut(&mut slots.states).chunks_mut(slot_len).map(Some));
    let (mut tasks, mut rows, mut rest) = (Vec::new(), 0..0, MatMut::<T>::of(&mut output));
    for StateSpan { positions, slot } in spans {
        rows = rows.end..rows.end + positions.len();
        let slot: &mut [f32] = states[*slot as usize].take().expect("one span for each slot");
        let (mut y, is_new) = (rest.take_rows(rows.len()), positions.start == 0);
        let states = slot[layer * shape.state_len()..].chunks_mut(shape.head_state_len());
        tasks.extend(heads.iter().zip(states).map(|(head, state)| Task {
            head,
            rows: rows.clone(),
            is_new,
            state,
            y: y.take_cols(shape.head_widths()[2]),
        }));
    }
    let longest = spans.iter().map(|span| span.positions.len()).max().unwrap_or(0);
    in_runs(&mut tasks, |tasks| {
        let mut tokens = Tokens::new(shape, longest.min(CHUNK));
        let (mut reads, mut tasks) = (Matrix::zeros(2, shape.value_width), tasks.peekable());
        while let Some(task) = tasks.next() {
            let next = tasks.peek().map_or(&[][..], |next| &next.state[..]);
            isa.run(
                #[inline(always)]
                || task.run(isa, shape, (&mut tokens, &mut reads), next),
            );
        }
    });
    output
}

impl<T: Element> Task<'_, T> {
    /// The state `next` is fetched meanwhile.
    #[inline(always)]
    fn run(
        &mut self,
        isa: Isa,
        shape: DeltaHeads,
        (tokens, reads): (&mut Tokens, &mut Matrix),
        next: &[f32],
    ) {
        if self.is_new {
            self.state.fill(0.0);
        }
        let (matrices, history) = self.state.split_at_mut(shape.head_state()[0]);
        let mut ahead = next.chunks(next.len().div_ceil(shape.group()).max(1));
        for rows in pieces(self.rows.clone(), CHUNK) {
            tokens.load(self.head, rows.clone(), history);
            let states = matrices.chunks_mut(shape.key_width * shape.value_width);
            for (member, state) in states.enumerate() {
                for (token, row) in rows.clone().enumerate() {
                    step(
                        isa,
                        (tokens.operands(member), token),
                        state,
                        reads,
                        ahead.next().unwrap_or_default(),
                    );
                    let y = self.y.row(row - self.rows.start);
                    tokens.gate_output(self.head, (token, member), reads.row(0), y);
                }
            }
        }
    }
}

/// Advances `state` [dk, dv] by one token, and leaves its output in the first row of `reads` [2, dv].
/// Half of `ahead` is fetched while the state is read, and half while it is written.
#[inline(always)]
fn step(
    isa: Isa,
    (x, token): (Operands, usize),
    state: &mut [f32],
    reads: &mut Matrix,
    ahead: &[f32],
) {
    let (q, k, v, gate) = (x.q.row(token), x.k.row(token), x.v.row(token), x.gates[token]);
    let readers = Mat::new(x.qk.row(token), 2, k.len());
    let (early, late) = ahead.split_at(ahead.len() / 2);
    let (before, early) = (Mat::new(state, k.len(), v.len()), Mat::new(early, 1, early.len()));
    multiply_fetching(isa, reads.view_mut(), readers, before, Store::Overwrite, early);
    let (score, mut second) = (lanes::dot(q, k), reads.view_mut());
    let mut first = second.take_rows(1);
    let (o, written) = (first.row(0), second.row(0));
    for ((o, written), v) in o.iter_mut().zip(&mut *written).zip(v) {
        *written = gate.beta * (v - gate.decay * *written);
        *o = gate.decay * *o + score * *written;
    }
    let mut late = late.chunks(late.len().div_ceil(k.len()).max(1));
    for (row, k) in state.chunks_exact_mut(v.len()).zip(k) {
        if let Some(piece) = late.next() {
            Prefetcher::fetch(Mat::new(piece, 1, piece.len()));
        }
        for (entry, written) in row.iter_mut().zip(&*written) {
            *entry = k.mul_add(*written, gate.decay * *entry);
        }
    }
}
