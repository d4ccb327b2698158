//! The chunked scan of a pack. A task walks the whole tree for one key head.

use tch::{Kind, Tensor};

use super::CHUNK;
use super::head::{Head, HeadGradients};
use super::rule::Rule;
use super::rule::backward::{Backward, Gradients};
use super::tokens::Tokens;
use crate::cpu::{Aligned, Element, Isa, Mat, MatMut, Matrix, for_each, pointwise};
use crate::delta::chunks::Chunk;
use crate::delta::weights::ByHead;
use crate::types::{DeltaHeads, Recurrence};

pub fn forward<T: Element>(isa: Isa, chunks: &[Chunk], x: Recurrence) -> Tensor {
    let (shape, weights, mut output) = (x.heads, ByHead::new(&x), x.empty_output());
    let mut rest = MatMut::<T>::of(&mut output);
    let heads = Head::<T>::all(x, &weights).into_iter();
    for_each(heads.map(|head| (head, rest.take_cols(shape.head_widths()[2]))), |(head, mut y)| {
        let mut task = Task::new(isa, shape, head);
        walk(chunks, shape, |chunk, state| task.forward(chunk, state, Some(&mut y)));
    });
    output
}

pub fn backward<T: Element>(
    isa: Isa,
    chunks: &[Chunk],
    d_y: &Tensor,
    x: Recurrence,
) -> (Tensor, ByHead) {
    let (shape, weights, mut d_projections) =
        (x.heads, ByHead::new(&x), x.projections.empty_like());
    let [conv, dt_bias, a_log] =
        [&weights.conv, &weights.dt_bias, &weights.a_log].map(Tensor::zeros_like);
    let size = [shape.key, shape.value_width].map(|len| len as i64);
    let norm = ferl_tensor::zeros(size, (Kind::Float, d_y.device()));
    let mut d_weights = ByHead { conv, dt_bias, a_log, norm };
    let (d_y, width) = (Mat::<T>::of(d_y), shape.head_widths()[2]);
    let d_heads = HeadGradients::all(shape, &mut d_projections, &mut d_weights);
    let heads = Head::<T>::all(x, &weights).into_iter().zip(d_heads);
    for_each(heads.enumerate(), |(index, (head, mut d_head))| {
        let d_y = d_y.cols(index * width..(index + 1) * width);
        let (mut task, mut buffers) = (Task::new(isa, shape, head), Backward::new(shape));
        let mut starts = Vec::new();
        walk(chunks, shape, |chunk, state| {
            starts.push(Aligned::copy_of(state));
            task.forward(chunk, state, None);
        });
        walk_back(chunks, shape, |chunk, d_state| {
            let mut state = starts.pop().expect("a state for each chunk");
            task.backward(chunk, (&mut state, d_state), (d_y, &mut d_head), &mut buffers);
        });
    });
    (d_projections, d_weights)
}

/// Has `advance` turn the state before each chunk into that after it. A state is kept only until
/// its last branch begins.
fn walk(chunks: &[Chunk], shape: DeltaHeads, mut advance: impl FnMut(&Chunk, &mut [f32])) {
    let mut branches = vec![0; chunks.len()];
    chunks.iter().filter_map(|chunk| chunk.parent).for_each(|parent| branches[parent] += 1);
    let mut ends: Vec<Aligned> = Vec::new();
    for (index, chunk) in chunks.iter().enumerate() {
        let mut state = match chunk.parent {
            None => Aligned::zeros(shape.head_state_len()),
            Some(parent) if branches[parent] == 1 => std::mem::take(&mut ends[parent]),
            Some(parent) => {
                branches[parent] -= 1;
                Aligned::copy_of(&ends[parent])
            }
        };
        advance(chunk, &mut state);
        ends.push(if branches[index] > 0 { state } else { Aligned::default() });
    }
}

/// Has `retreat` turn the gradient of the state after each chunk into that of the state before it,
/// from the last chunk to the first.
fn walk_back(chunks: &[Chunk], shape: DeltaHeads, mut retreat: impl FnMut(&Chunk, &mut [f32])) {
    let mut d_ends = Vec::from_iter(chunks.iter().map(|_| None::<Aligned>));
    for (index, chunk) in chunks.iter().enumerate().rev() {
        let d_end = d_ends[index].take();
        let mut d_state = d_end.unwrap_or_else(|| Aligned::zeros(shape.head_state_len()));
        retreat(chunk, &mut d_state);
        match chunk.parent.map(|parent| &mut d_ends[parent]) {
            Some(Some(sum)) => pointwise::add(sum, &d_state),
            Some(first) => *first = Some(d_state),
            None => {}
        }
    }
}

/// One key head, with its buffers.
struct Task<'a, T> {
    isa: Isa,
    shape: DeltaHeads,
    head: Head<'a, T>,
    tokens: Tokens,
    rule: Rule,
    /// [n, dv]: the rule's output, and then its gradient.
    o: Matrix,
}

impl<'a, T: Element> Task<'a, T> {
    fn new(isa: Isa, shape: DeltaHeads, head: Head<'a, T>) -> Self {
        let (tokens, rule) = (Tokens::new(shape, CHUNK), Rule::new(isa, shape));
        Self { isa, shape, head, tokens, rule, o: Matrix::zeros(CHUNK, shape.value_width) }
    }

    /// Advances `state`, and fills the chunk's rows of any output `y`.
    fn forward(&mut self, chunk: &Chunk, state: &mut [f32], mut y: Option<&mut MatMut<T>>) {
        let Self { isa, shape, head, tokens, rule, o } = self;
        let (height, width) = (shape.key_width, shape.value_width);
        let (matrices, history) = state.split_at_mut(shape.head_state()[0]);
        isa.run(
            #[inline(always)]
            || {
                tokens.load(head, chunk.rows.clone(), history);
                for (member, state) in matrices.chunks_mut(height * width).enumerate() {
                    let (x, start) = (tokens.operands(member), Mat::new(state, height, width));
                    rule.solve(x, start);
                    if let Some(y) = &mut y {
                        rule.read(x, start, o);
                        for (token, row) in chunk.rows.clone().enumerate() {
                            tokens.gate_output(head, (token, member), o.row(token), y.row(row));
                        }
                    }
                    rule.advance(x, state);
                }
            },
        );
    }

    /// Computes the chunk again from `state`, and carries `d_state` back through it.
    fn backward(
        &mut self,
        chunk: &Chunk,
        (state, d_state): (&mut [f32], &mut [f32]),
        (d_y, d_head): (Mat<T>, &mut HeadGradients<T>),
        buffers: &mut Backward,
    ) {
        let Self { isa, shape, head, tokens, rule, o } = self;
        let (n, height, width) = (chunk.rows.len(), shape.key_width, shape.value_width);
        let (matrices, history) = state.split_at_mut(shape.head_state()[0]);
        let (d_matrices, d_history) = d_state.split_at_mut(matrices.len());
        let mut d_qkv = Aligned::zeros(n * shape.head_channels());
        let (mut d_gates, mut d_unit) = (vec![[0.0; 2]; n], vec![0.0; width]);
        isa.run(
            #[inline(always)]
            || {
                tokens.load(head, chunk.rows.clone(), history);
                let states =
                    matrices.chunks(height * width).zip(d_matrices.chunks_mut(height * width));
                for (member, (state, d_state)) in states.enumerate() {
                    let (x, start) = (tokens.operands(member), Mat::new(state, height, width));
                    rule.solve(x, start);
                    rule.read(x, start, o);
                    for token in 0..n {
                        let rows = (o.row_mut(token), &mut d_unit[..]);
                        tokens.gate_output_backward((head, d_head), (token, member), rows, d_y);
                    }
                    let mut rest = MatMut::new(&mut d_qkv, n, shape.head_channels());
                    let [q, k] = [height; 2].map(|width| rest.take_cols(width));
                    let d_x = Gradients {
                        q,
                        k,
                        v: rest.cols(tokens.columns(member)),
                        gates: &mut d_gates,
                    };
                    buffers.run((rule, x), (state, d_state), o, d_x);
                    tokens.gates_backward(d_head, member, &d_gates);
                }
                tokens.backward((head, d_head), &mut d_qkv, d_history);
            },
        );
    }
}
