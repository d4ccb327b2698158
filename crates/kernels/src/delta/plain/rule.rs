//! The delta rule in chunks, as matrix products over all chunks at once.
//!
//! In a chunk that starts from the state `S`, let `D[i, j]` be the decay from token j to token i,
//! `a[i]` that from the start to i, and `e[j]` that from j to the end. Vectors scale rows. The
//! rows `U` that the tokens write to the state solve a triangular system:
//!
//! ```text
//! A = beta (D * K K'), below the diagonal      (I + A) U = beta (V - a K S)
//! P = D * Q K'                                 O = a Q S + P U
//! the next state is a[last] S + (e K)' U
//! ```
//!
//! The next state is affine in `S`, so only one product for each depth of the tree waits for another.

use std::ops::Range;

use tch::Tensor;

use super::plan::Plan;

/// The rule's operands, or their gradients, as [N, Hk, g, C, width]. Queries and keys have 1 for g.
pub struct Operands {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub beta: Tensor,
    pub log_decay: Tensor,
}

/// A forward pass.
pub struct Rule {
    x: Operands,
    decays: Tensor,
    from_start: Tensor,
    to_end: Tensor,
    /// `D * K K'`, below the diagonal.
    overlaps: Tensor,
    /// The inverse of `I + A`.
    inverse: Tensor,
    /// `U` falls by `erased S`.
    erased: Tensor,
    /// [dk, dk]: the linear part of the map from `S` to the next state.
    transition: Tensor,
    scores: Tensor,
    written: Tensor,
    starts: Tensor,
    /// The state after each chunk [N, Hk, g, dk, dv].
    pub ends: Tensor,
}

fn t(x: &Tensor) -> Tensor {
    x.transpose(-1, -2)
}

fn row_sums(x: Tensor) -> Tensor {
    x.sum_dim_intlist(-1, true, None)
}

/// The sum of each row and all later ones.
fn suffix_sums(x: Tensor) -> Tensor {
    x.flip(-2).cumsum(-2, None).flip(-2)
}

fn level(x: &Tensor, chunks: &Range<i64>) -> Tensor {
    x.slice(0, chunks.start, chunks.end, 1)
}

impl Rule {
    /// `initial` has the state before each root.
    pub fn new(plan: &Plan, x: Operands, initial: &Tensor) -> Self {
        let Operands { q, k, v, beta, log_decay } = &x;
        // Each entry is summed on its own, since a difference of running sums would cancel.
        let square = [-1, -1, -1, -1, log_decay.size()[3]];
        let decays = log_decay.expand(square, false).tril(-1).cumsum(-2, None).exp().tril(0);
        let (from_start, to_end) = (log_decay.cumsum(-2, None).exp(), t(&decays.narrow(-2, -1, 1)));
        let overlaps = (k.matmul(&t(k)) * &decays).tril(-1);
        let identity = decays.ones_like().tril(0).triu(0);
        let inverse = (&overlaps * beta).linalg_solve_triangular(&identity, false, true, true);
        let erased = inverse.matmul(&(k * (beta * &from_start)));
        let unerased = inverse.matmul(&(v * beta));
        let keys_at_end = t(&(k * &to_end));
        let transition = -keys_at_end.matmul(&erased);
        let _ = transition.diagonal(0, -2, -1).g_add_(&from_start.select(-2, -1));
        let ends = keys_at_end.matmul(&unerased);
        let starts = hand_down(plan, &transition, &ends, initial);
        let (written, scores) = (unerased - erased.matmul(&starts), q.matmul(&t(k)) * &decays);
        Self {
            x,
            decays,
            from_start,
            to_end,
            overlaps,
            inverse,
            erased,
            transition,
            scores,
            written,
            starts,
            ends,
        }
    }

    pub fn output(&self) -> Tensor {
        self.x.q.matmul(&self.starts) * &self.from_start + self.scores.matmul(&self.written)
    }

    pub fn backward(self, plan: &Plan, d_o: &Tensor) -> Operands {
        let Self { x: Operands { q, k, v, beta, .. }, decays, from_start, to_end, .. } = &self;
        let (d_read, d_written) = (d_o * from_start, t(&self.scores).matmul(d_o));
        let d_starts = t(q).matmul(&d_read) - t(&self.erased).matmul(&d_written);
        let d_ends = sum_up(plan, &self.transition, &d_starts);
        // The gradients of the system's right side, and of the entries of `A` and `P`.
        let d_right = t(&self.inverse).matmul(&(d_written + k.matmul(&d_ends) * to_end));
        let d_system = -d_right.matmul(&t(&self.written)).tril(-1);
        let d_scores = d_o.matmul(&t(&self.written));
        let d_v = &d_right * beta;
        let d_beta = row_sums(d_right * (v - k.matmul(&self.starts) * from_start))
            + row_sums(&d_system * &self.overlaps);

        let d_q_at_start = d_read.matmul(&t(&self.starts));
        let d_k_at_start = -(&d_v * from_start).matmul(&t(&self.starts));
        let d_k_at_end = (&self.written * to_end).matmul(&t(&d_ends));
        // A token's log-decay is in every path that begins before the token and ends at or after it.
        let within = &d_scores * &self.scores + &d_system * &self.overlaps * beta;
        let from_tokens = suffix_sums(within) + t(&row_sums(k * &d_k_at_end));
        let from_state = suffix_sums(row_sums(q * &d_q_at_start + k * &d_k_at_start));
        let through = (&self.starts * d_ends).sum_dim_intlist(&[-2, -1][..], true, None);
        let log_decay =
            row_sums(from_tokens.tril(-1)) + from_state + through * from_start.narrow(-2, -1, 1);

        let (d_qk, d_kk) = (d_scores * decays, d_system * decays * beta);
        let d_q = d_q_at_start + d_qk.matmul(k);
        let d_k = d_k_at_start + d_k_at_end + t(&d_qk).matmul(q) + (t(&d_kk) + d_kk).matmul(k);
        let [q, k] = [d_q, d_k].map(|of_group| of_group.sum_dim_intlist(2, true, None));
        Operands { q, k, v: d_v, beta: d_beta, log_decay }
    }
}

/// The state before each chunk. `ends` comes as what each chunk makes of a zero state, and is
/// completed in place.
fn hand_down(plan: &Plan, transition: &Tensor, ends: &Tensor, initial: &Tensor) -> Tensor {
    let starts = plan.levels.iter().map(|chunks| {
        let start = match chunks.start {
            0 => initial.shallow_clone(),
            _ => ends.index_select(0, &level(&plan.parents, chunks)),
        };
        let _ = level(ends, chunks).g_add_(&level(transition, chunks).matmul(&start));
        start
    });
    Tensor::cat(&Vec::from_iter(starts), 0)
}

/// The gradient of the state after each chunk. `d_starts` is what reaches the state before each
/// chunk from that chunk's own outputs.
fn sum_up(plan: &Plan, transition: &Tensor, d_starts: &Tensor) -> Tensor {
    let mut d_ends = d_starts.zeros_like();
    for chunks in plan.levels[1..].iter().rev() {
        let carried = t(&level(transition, chunks)).matmul(&level(&d_ends, chunks));
        let d_start = carried + level(d_starts, chunks);
        let _ = d_ends.index_add_(0, &level(&plan.parents, chunks), &d_start);
    }
    d_ends
}
