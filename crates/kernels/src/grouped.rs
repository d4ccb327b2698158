//! Grouped GEMM: each expert's rows of a [`Dispatch`] are multiplied by that expert's own matrix.
//! An expert that has no row is never read.

use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::{Store, with_element};
use crate::cuda::{self, Gpu};
use crate::flops::matmul_span;
use crate::matmul::{add_matmul, matmul_into};
use crate::types::Dispatch;

/// `a b[e]` [N, n] for each expert's rows of `a` [N, m]. `b` [E, m, n] may be a transposed view,
/// which is the fast layout for decoding.
pub fn grouped_matmul(a: &Tensor, b: &Tensor, dispatch: &Dispatch) -> Tensor {
    let mut product = ferl_tensor::empty([a.size()[0], b.size()[2]], (a.kind(), a.device()));
    multiply(&mut product, a, b, dispatch, Store::Overwrite);
    product
}

/// Adds [`grouped_matmul`] to `sum`, which may be some columns of a wider matrix.
pub fn add_grouped_matmul(sum: &mut Tensor, a: &Tensor, b: &Tensor, dispatch: &Dispatch) {
    multiply(sum, a, b, dispatch, Store::Add);
}

/// `sum[e] += left' right` over each expert's rows of `left` [N, m] and `right` [N, n], in the
/// dtype of the contiguous `sum` [E, m, n].
pub fn add_grouped_gradient(sum: &mut Tensor, left: &Tensor, right: &Tensor, dispatch: &Dispatch) {
    let Backend::Cpu(isa) = Backend::of(left) else {
        return for_each_expert(dispatch, |expert, own| {
            add_matmul(&mut sum.get(expert), &own(left).tr(), &own(right));
        });
    };
    let multiply_adds = left.numel() * right.size()[1] as usize;
    let _span = matmul_span("grouped matmul, weight gradient", multiply_adds);
    with_element!(left, T => with_element!(sum, C => {
        tuned::add_gradient::<T, C>(isa, sum, left, right, dispatch)
    }));
}

fn multiply(c: &mut Tensor, a: &Tensor, b: &Tensor, dispatch: &Dispatch, store: Store) {
    let (experts, depth, columns) = b.size3().expect("a matrix for each expert");
    let rows = dispatch.slots.numel();
    assert_eq!((experts as usize, a.size()), (dispatch.experts(), vec![rows as i64, depth]));
    let name = if b.stride()[2] == 1 { "grouped matmul, input gradient" } else { "grouped matmul" };
    let span = || matmul_span(name, a.numel() * columns as usize);
    if let Backend::Cpu(isa) = Backend::of(a) {
        let _span = span();
        return with_element!(a, T => tuned::multiply::<T>(isa, c, a, b, dispatch, store));
    }
    // A GEMM for each expert needs the experts' sizes on the host.
    let gpu = Gpu::current(a.device());
    let must_not_wait = gpu.as_ref().is_some_and(|gpu| gpu.is_capturing());
    let is_decoding = gpu.is_some_and(|gpu| gpu.is_decoding());
    let kernel = cuda::experts::Projection::new(c, a, b)
        .filter(|kernel| must_not_wait || is_decoding || kernel.beats_a_loop());
    if kernel.is_none() && !must_not_wait {
        let gemm = if store == Store::Add { add_matmul } else { matmul_into };
        return for_each_expert(dispatch, |expert, own| gemm(&mut own(c), &own(a), &b.get(expert)));
    }
    let _span = span();
    match (kernel, store) {
        (Some(kernel), _) => kernel.launch(dispatch, store == Store::Add),
        (None, Store::Add) => *c += plain(a, b, dispatch),
        (None, Store::Overwrite) => c.copy_(&plain(a, b, dispatch)),
    }
}

/// Calls `work` with each expert that has rows, and with what selects those rows of a matrix.
fn for_each_expert(dispatch: &Dispatch, work: impl Fn(i64, &dyn Fn(&Tensor) -> Tensor)) {
    for (expert, rows) in (0..).zip(dispatch.groups()).filter(|(_, rows)| !rows.is_empty()) {
        work(expert, &|x| x.narrow(0, rows.start as i64, rows.len() as i64));
    }
}

/// Every expert multiplies every row. That needs no sizes from the device, so it can be captured.
fn plain(a: &Tensor, b: &Tensor, dispatch: &Dispatch) -> Tensor {
    let row_experts = dispatch.row_experts().unsqueeze(1);
    (1..b.size()[0]).fold(a.mm(&b.get(0)), |others, expert| {
        a.mm(&b.get(expert)).where_self(&row_experts.eq(expert), &others)
    })
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::{Element, Isa, Mat, MatMut, Product, Store, grouped_gemm, values_mut};
    use crate::types::Dispatch;

    pub fn multiply<T: Element>(
        isa: Isa,
        c: &mut Tensor,
        a: &Tensor,
        b: &Tensor,
        dispatch: &Dispatch,
        store: Store,
    ) {
        let (mut c, a) = (MatMut::<T>::of(c), Mat::<T>::of(a));
        let products = dispatch.groups().iter().zip(Mat::stacked_in(b)).map(|(rows, b)| Product {
            c: c.take_rows(rows.len()),
            a: a.rows(rows.clone()),
            b,
        });
        grouped_gemm(isa, products.collect(), store);
    }

    pub fn add_gradient<T: Element, C: Element>(
        isa: Isa,
        sum: &mut Tensor,
        left: &Tensor,
        right: &Tensor,
        dispatch: &Dispatch,
    ) {
        let (left, right) = (Mat::<T>::of(left), Mat::<T>::of(right));
        let (m, n) = (left.width(), right.width());
        assert_eq!(sum.size(), [dispatch.experts(), m, n].map(|len| len as i64));
        let sums = values_mut::<C>(sum).chunks_mut(m * n);
        let products = dispatch.groups().iter().zip(sums).map(|(rows, sum)| Product {
            c: MatMut::new(sum, m, n),
            a: left.rows(rows.clone()).t(),
            b: right.rows(rows.clone()),
        });
        grouped_gemm(isa, products.collect(), Store::Add);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tch::Kind;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{
        assert_close, assert_rounded, bf16, coarse_noise, noise, seeded, with_threads,
    };

    /// One slot for each token, with these many rows for each expert.
    fn dispatch_of(counts: &[usize]) -> Dispatch {
        let ids = (0i64..).zip(counts).flat_map(|(expert, &count)| vec![expert; count]);
        Dispatch::new(&Tensor::from_slice(&Vec::from_iter(ids)).unsqueeze(1), counts.len())
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn every_version_agrees_with_autograd(
            counts in prop::collection::vec(prop_oneof![2 => Just(0), 4 => 1..20usize, 1 => 180..260usize], 1..7),
            m in 1..150usize,
            n in 1..200usize,
            transposed: bool,
        ) {
            let (dispatch, rows, experts) = (dispatch_of(&counts), counts.iter().sum(), counts.len());
            let (a, d_y) = (coarse_noise(1, &[rows, m]), coarse_noise(2, &[rows, n]));
            let b = match transposed {
                true => coarse_noise(3, &[experts, n, m]).transpose(1, 2),
                false => coarse_noise(3, &[experts, m, n]),
            };
            let leaf = b.detach().set_requires_grad(true);
            let y = plain(&a, &leaf, &dispatch);
            let before = noise(4, &[experts, m, n]);
            let d_b = &before + &Tensor::run_backward(&[(&y * &d_y).sum(None)], &[&leaf], false, false)[0];
            // The tuned version takes the first two dtypes, and a GEMM for each expert the last.
            for kind in [Kind::Float, Kind::BFloat16, Kind::Double] {
                let [a, b, d_y] = [&a, &b, &d_y].map(|x| x.to_kind(kind));
                let mut sum = before.copy();
                add_grouped_gradient(&mut sum, &a, &d_y, &dispatch);
                assert_close(&sum, &d_b, 2e-6);
                if kind != Kind::BFloat16 {
                    assert_close(&grouped_matmul(&a, &b, &dispatch), &y, 2e-6);
                }
            }
            for isa in Isa::available() {
                let mut sum = bf16(&Tensor::cat(&[&a, &d_y], 1)).narrow(1, m as i64, n as i64);
                tuned::multiply::<Bf16>(isa, &mut sum, &bf16(&a), &bf16(&b), &dispatch, Store::Add);
                assert_rounded(&sum, &(&y + &d_y));
            }
        }
    }

    #[test]
    fn each_expert_gets_the_bits_of_its_own_gemm_on_any_threads() {
        let dispatch = dispatch_of(&[1, 0, 7, 700, 30]);
        for (kind, threads) in [(Kind::Float, 1), (Kind::Float, 5), (Kind::BFloat16, 3)] {
            let (x, w) =
                (noise(1, &[738, 1300]).to_kind(kind), noise(2, &[5, 144, 1300]).to_kind(kind));
            let _ = w.get(1).fill_(f64::NAN);
            let mut d_w = noise(3, &[5, 144, 1300]);
            let (y, expected_d_w) = (grouped_matmul(&x, &w.transpose(1, 2), &dispatch), d_w.copy());
            with_threads(threads, || {
                assert!(grouped_matmul(&x, &w.transpose(1, 2), &dispatch).equal(&y));
                add_grouped_gradient(&mut d_w, &y, &x, &dispatch);
            });
            // With AMX, a lone GEMM of bf16 is torch's.
            if matches!(Backend::of_gemm(&x), Backend::Cpu(_)) {
                for_each_expert(&dispatch, |expert, own| {
                    assert!(own(&y).equal(&crate::project(&own(&x), &w.get(expert))));
                    add_matmul(&mut expected_d_w.get(expert), &own(&y).tr(), &own(&x));
                });
                assert!(d_w.equal(&expected_d_w));
            }
        }
    }
}
