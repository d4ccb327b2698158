//! Sorts tokens by expert, and brings the experts' results back to their tokens.

use tch::{Device, Tensor};

use crate::backend::Backend;
use crate::cpu::with_element;
use crate::cuda::{self, Gpu};
use crate::flops::kernel_span;
use crate::types::Dispatch;

impl Dispatch {
    /// `ids` [T, k] are each token's experts, as i64 below `experts`. It never waits for a GPU.
    pub fn new(ids: &Tensor, experts: usize) -> Self {
        let (_span, ids) = (kernel_span("sort by expert"), &ids.contiguous());
        let lists = match ids.device() {
            Device::Cpu if Gpu::current(Device::Cpu).is_none() => tuned::sort(ids, experts),
            _ => cuda::experts::sort(ids, experts).unwrap_or_else(|| plain::sort(ids, experts)),
        };
        Self::from_lists(&lists, ids)
    }

    /// For tokens of one slot that come in runs: one for each of `experts` in turn, and then again.
    /// The runs' `lens` are given on the device and on the host, so nothing ever waits for a GPU.
    pub fn of_runs(device_lens: &Tensor, lens: &[usize], experts: usize) -> Self {
        let runs = Tensor::repeat_interleave(device_lens, lens.iter().sum::<usize>() as i64);
        let sizes = (0..experts).map(|expert| lens[expert..].iter().step_by(experts).sum());
        Self::new(&runs.remainder(experts as i64).unsqueeze(1), experts).with_sizes(sizes)
    }

    /// The number of rows of each expert [E].
    pub fn counts(&self) -> Tensor {
        self.offsets.slice(0, 1, None, 1) - self.offsets.slice(0, None, -1, 1)
    }

    /// Each row's value [N], from each slot's [T, k].
    pub fn by_row(&self, values: &Tensor) -> Tensor {
        values.view(-1).index_select(0, &self.slots)
    }

    /// Each slot's value [T, k], from each row's.
    pub fn by_slot(&self, values: &Tensor) -> Tensor {
        values.take(&self.rows)
    }

    /// Each row's expert [N].
    pub fn row_experts(&self) -> Tensor {
        self.by_row(&self.rows).bucketize(&self.offsets, false, true) - 1
    }

    /// Copies each token of `x` [T, width] to its rows [N, width].
    pub fn permute(&self, x: &Tensor) -> Tensor {
        let _span = kernel_span("permute");
        assert_eq!(x.size()[0], self.rows.size()[0]);
        cuda::experts::sum_rows(x, &self.tokens.unsqueeze(1), None).unwrap_or_else(|| {
            let size = [self.tokens.size()[0], x.size()[1]];
            x.index_select_out(&ferl_tensor::empty(size, (x.kind(), x.device())), 0, &self.tokens)
        })
    }

    /// Each token's sum [T, width] of its `rows` [N, width], times any f32 `weights` [T, k].
    /// Without weights it is the gradient of [`Self::permute`].
    pub fn combine(&self, rows: &Tensor, weights: Option<&Tensor>) -> Tensor {
        let _span = kernel_span("combine");
        assert_eq!(rows.size()[0], self.slots.size()[0]);
        match Backend::of(rows) {
            Backend::Cpu(isa) => {
                with_element!(rows, T => tuned::combine::<T>(isa, self, rows, weights))
            }
            Backend::Plain => cuda::experts::sum_rows(rows, &self.rows, weights)
                .unwrap_or_else(|| plain::combine(self, rows, weights)),
        }
    }

    /// Multiplies each of `rows` [N, width] by its slot's f32 weight in `weights` [T, k].
    pub fn weigh(&self, rows: &mut Tensor, weights: &Tensor) {
        let _span = kernel_span("weigh");
        let factors = self.by_row(weights);
        match Backend::of(rows) {
            Backend::Cpu(isa) => with_element!(rows, T => tuned::scale::<T>(isa, rows, &factors)),
            Backend::Plain => *rows *= factors.unsqueeze(1),
        }
    }

    /// For each slot [T, k], the f32 dot product of its rows in `a` and `b` [N, width]. It is the
    /// gradient of the weights, given the rows and the gradient of the weighted rows.
    pub fn dots(&self, a: &Tensor, b: &Tensor) -> Tensor {
        let _span = kernel_span("weigh backward");
        let dots = match Backend::of(a) {
            Backend::Cpu(isa) => with_element!(a, T => tuned::dots::<T>(isa, a, b)),
            Backend::Plain => plain::dots(a, b),
        };
        self.by_slot(&dots)
    }
}

mod plain {
    use tch::{Kind, Tensor};

    use crate::types::Dispatch;

    /// The lists of [`Dispatch::from_lists`].
    pub fn sort(ids: &Tensor, experts: usize) -> Tensor {
        let (top_k, ids) = (ids.size()[1], ids.view(-1));
        let zeros = ids.new_zeros([experts as i64 + 1], (Kind::Int64, ids.device()));
        let offsets = zeros.index_add(0, &(&ids + 1), &ids.ones_like()).cumsum(0, Kind::Int64);
        let slots = ids.argsort_stable(true, 0, false);
        let (tokens, rows) = (slots.floor_divide_scalar(top_k), slots.argsort(0, false));
        Tensor::cat(&[offsets, slots, tokens, rows], 0)
    }

    pub fn combine(dispatch: &Dispatch, rows: &Tensor, weights: Option<&Tensor>) -> Tensor {
        let by_slot = rows.index(&[Some(&dispatch.rows)]);
        let terms = match weights {
            Some(weights) => by_slot * weights.unsqueeze(2),
            None => by_slot,
        };
        terms.sum_dim_intlist(1, false, Kind::Float).to_kind(rows.kind())
    }

    pub fn dots(a: &Tensor, b: &Tensor) -> Tensor {
        (a.to_kind(Kind::Float) * b).sum_dim_intlist(1, false, Kind::Float)
    }
}

mod tuned {
    use tch::{Device, Kind, Tensor};

    use crate::cpu::{
        Element, Isa, for_each, lanes, rows_per_task, values, values_mut, with_scratch,
    };
    use crate::types::{Dispatch, indices};

    /// A counting sort.
    pub fn sort(ids: &Tensor, experts: usize) -> Tensor {
        let (top_k, ids) = (ids.size()[1], indices(ids));
        let mut lists = vec![0i64; experts + 1 + 3 * ids.len()];
        let (offsets, rest) = lists.split_at_mut(experts + 1);
        let (slots, rest) = rest.split_at_mut(ids.len());
        let (tokens, rows) = rest.split_at_mut(ids.len());
        ids.iter().for_each(|id| offsets[id + 1] += 1);
        (0..experts).for_each(|expert| offsets[expert + 1] += offsets[expert]);
        let mut next_rows = offsets.to_vec();
        for ((slot, id), row) in (0..).zip(ids).zip(rows) {
            *row = next_rows[id];
            (slots[*row as usize], tokens[*row as usize]) = (slot, slot / top_k);
            next_rows[id] += 1;
        }
        ferl_tensor::vector(&lists, Device::Cpu)
    }

    /// A token's rows are added in the order of its slots.
    pub fn combine<T: Element>(
        isa: Isa,
        dispatch: &Dispatch,
        rows: &Tensor,
        weights: Option<&Tensor>,
    ) -> Tensor {
        let (tokens, top_k) = dispatch.rows.size2().expect("a matrix");
        let mut y = ferl_tensor::empty([tokens, rows.size()[1]], (rows.kind(), rows.device()));
        let (top_k, width) = (top_k as usize, rows.size()[1] as usize);
        let (rows, weights) = (values::<T>(rows), weights.map(values::<f32>));
        let (slot_rows, task) = (indices(&dispatch.rows), rows_per_task(top_k * width));
        for_each(values_mut::<T>(&mut y).chunks_mut(task * width).enumerate(), |(index, y)| {
            with_scratch(width, |sums| {
                isa.run(
                    #[inline(always)]
                    || {
                        for (token, y) in (index * task..).zip(y.chunks_mut(width)) {
                            sums.fill(0.0);
                            for slot in token * top_k..(token + 1) * top_k {
                                let weight = weights.map_or(1.0, |weights| weights[slot]);
                                for (sum, x) in
                                    sums.iter_mut().zip(&rows[slot_rows[slot] * width..])
                                {
                                    *sum += weight * x.widen();
                                }
                            }
                            for (y, &sum) in y.iter_mut().zip(&*sums) {
                                *y = T::narrow(sum);
                            }
                        }
                    },
                );
            });
        });
        y
    }

    pub fn scale<T: Element>(isa: Isa, rows: &mut Tensor, factors: &Tensor) {
        let (width, factors) = (rows.size()[1] as usize, values::<f32>(factors));
        let task = rows_per_task(width);
        let tasks = values_mut::<T>(rows).chunks_mut(task * width).zip(factors.chunks(task));
        for_each(tasks, |(rows, factors)| {
            isa.run(
                #[inline(always)]
                || {
                    for (row, factor) in rows.chunks_mut(width).zip(factors) {
                        for x in row {
                            *x = T::narrow(x.widen() * factor);
                        }
                    }
                },
            );
        });
    }

    pub fn dots<T: Element>(isa: Isa, a: &Tensor, b: &Tensor) -> Tensor {
        assert_eq!(a.size(), b.size());
        let mut dots = ferl_tensor::empty([a.size()[0]], (Kind::Float, Device::Cpu));
        let width = a.size()[1] as usize;
        let task = rows_per_task(2 * width);
        let inputs = values::<T>(a).chunks(task * width).zip(values::<T>(b).chunks(task * width));
        for_each(values_mut::<f32>(&mut dots).chunks_mut(task).zip(inputs), |(dots, (a, b))| {
            isa.run(
                #[inline(always)]
                || {
                    for ((dot, a), b) in dots.iter_mut().zip(a.chunks(width)).zip(b.chunks(width)) {
                        *dot = lanes::dot(a, b);
                    }
                },
            );
        });
        dots
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, noise, seeded};

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn runs_are_sorted_as_their_tokens_would_be(
            mut lens in prop::collection::vec(0..3usize, 12),
            experts in 1..5usize,
            is_empty: bool,
        ) {
            lens.iter_mut().for_each(|len| *len *= usize::from(!is_empty));
            let ids = lens.iter().enumerate().flat_map(|(run, &len)| vec![(run % experts) as i64; len]);
            let expected = Dispatch::new(&Tensor::from_slice(&Vec::from_iter(ids)).unsqueeze(1), experts);
            let on_device = Tensor::from_slice(&Vec::from_iter(lens.iter().map(|&len| len as i64)));
            let dispatch = Dispatch::of_runs(&on_device, &lens, experts);
            prop_assert!(dispatch.slots.equal(&expected.slots));
            prop_assert_eq!(dispatch.groups(), expected.groups());
            prop_assert!(dispatch.counts().equal(&on_device.view([-1, experts as i64]).sum_dim_intlist(0, false, None)));
        }

        #[test]
        fn both_versions_agree_with_autograd(
            tokens in 0..200usize,
            experts in 1..20usize,
            top_k in 1..5usize,
            width in 1..300usize,
        ) {
            let top_k = top_k.min(experts);
            let ids = noise(1, &[tokens, experts]).topk(top_k as i64, 1, true, true).1;
            prop_assert!(tuned::sort(&ids, experts).equal(&plain::sort(&ids, experts)));
            let dispatch = Dispatch::new(&ids, experts);
            prop_assert!(dispatch.row_experts().equal(&ids.view(-1).sort(0, false).0));
            prop_assert!(dispatch.row_experts().take(&dispatch.rows).equal(&ids));

            let (rows, weights) = (coarse_noise(2, &[tokens * top_k, width]), noise(3, &[tokens, top_k]));
            let d_y = coarse_noise(4, &[tokens, width]);
            let leaves = [&rows, &weights].map(|x| x.copy().set_requires_grad(true));
            let y = plain::combine(&dispatch, &leaves[0], Some(&leaves[1]));
            let expected = Tensor::run_backward(&[(&y * &d_y).sum(None)], &leaves, false, false);
            for narrow in [Tensor::copy, bf16] {
                let mut d_rows = dispatch.permute(&narrow(&d_y));
                assert_close(&dispatch.dots(&d_rows, &narrow(&rows)), &expected[1], 1e-5);
                dispatch.weigh(&mut d_rows, &weights);
                prop_assert!(d_rows.equal(&narrow(&expected[0])));
            }
            for isa in Isa::available() {
                assert_close(&tuned::dots::<f32>(isa, &rows, &rows), &plain::dots(&rows, &rows), 1e-5);
                assert_close(&tuned::combine::<f32>(isa, &dispatch, &rows, Some(&weights)), &y, 1e-6);
                let sums = tuned::combine::<Bf16>(isa, &dispatch, &bf16(&rows), None);
                assert_rounded(&sums, &plain::combine(&dispatch, &rows, None));
            }
        }
    }
}
