//! GEMM, with a bias, a scale or an accumulating result. `w'` is the transpose of `w`.

use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::{self, Element, Isa, Mat, MatMut, Store, with_element};
use crate::cuda;
use crate::flops::matmul_span;

/// `a b`. Either may be a transposed view.
pub fn matmul(a: &Tensor, b: &Tensor) -> Tensor {
    let mut product = ferl_tensor::empty([a.size()[0], b.size()[1]], (a.kind(), a.device()));
    matmul_into(&mut product, a, b);
    product
}

/// `x w'` [T, outputs]. On the CPU it makes no transposed view of `w`: in decoding, the other
/// threads would wait while torch made one for each weight.
pub fn project(x: &Tensor, w: &Tensor) -> Tensor {
    let Backend::Cpu(isa) = Backend::of_gemm(x) else { return matmul(x, &w.tr()) };
    let outputs = w.size()[0];
    let mut y = ferl_tensor::empty([x.size()[0], outputs], (x.kind(), x.device()));
    let _span = matmul_span("matmul", x.numel() * outputs as usize);
    tuned(isa, &mut y, x, Right::Transposed(w), Store::Overwrite);
    y
}

/// `x w' + bias`, which is one launch on a GPU.
pub fn project_with_bias(x: &Tensor, w: &Tensor, bias: &Tensor) -> Tensor {
    if cuda::gemm::has_epilogue(x) {
        let _span = span(x, &w.tr());
        return bias.addmm(x, &w.tr());
    }
    let mut y = project(x, w);
    y += bias;
    y
}

/// `scale * x w'`, which is one launch on a GPU.
pub fn project_scaled(x: &Tensor, w: &Tensor, scale: f64) -> Tensor {
    if cuda::gemm::has_epilogue(x) {
        let _span = span(x, &w.tr());
        return cuda::gemm::scaled_matmul(x, &w.tr(), scale);
    }
    project(x, w) * scale
}

/// `product = a b`, in the dtype of `product`.
pub fn matmul_into(product: &mut Tensor, a: &Tensor, b: &Tensor) {
    let _span = span(a, b);
    match Backend::of_gemm(a) {
        Backend::Cpu(isa) => tuned(isa, product, a, Right::Just(b), Store::Overwrite),
        Backend::Plain if product.kind() == a.kind() => drop(a.mm_out(product, b)),
        Backend::Plain => {
            cuda::gemm::matmul_into(product, a, b).unwrap_or_else(|| product.copy_(&a.mm(b)))
        }
    }
}

/// `sum += a b`, in the dtype of `sum`.
pub fn add_matmul(sum: &mut Tensor, a: &Tensor, b: &Tensor) {
    let _span = span(a, b);
    match Backend::of_gemm(a) {
        Backend::Cpu(isa) => tuned(isa, sum, a, Right::Just(b), Store::Add),
        Backend::Plain => cuda::gemm::add_matmul(sum, a, b).unwrap_or_else(|| *sum += a.mm(b)),
    }
}

/// Names a GEMM in the trace by its operands' layout, which tells its use: `x w'`, `dy w` or `dy'
/// x`.
fn span(a: &Tensor, b: &Tensor) -> ferl_base::trace::Span {
    let is_transposed = |x: &Tensor| x.stride()[1] != 1;
    let name = match (is_transposed(a), is_transposed(b)) {
        (true, _) => "matmul, weight gradient",
        (false, false) => "matmul, input gradient",
        (false, true) => "matmul",
    };
    matmul_span(name, a.numel() * b.size()[1] as usize)
}

/// The right-hand operand of a GEMM.
#[derive(Clone, Copy)]
enum Right<'a> {
    Just(&'a Tensor),
    Transposed(&'a Tensor),
}

impl<'a> Right<'a> {
    fn view<T: Element>(self) -> Mat<'a, T> {
        match self {
            Self::Just(tensor) => Mat::of(tensor),
            Self::Transposed(tensor) => Mat::of(tensor).t(),
        }
    }
}

fn tuned(isa: Isa, c: &mut Tensor, a: &Tensor, b: Right, store: Store) {
    with_element!(a, T => with_element!(c, C => {
        cpu::gemm::<T, C>(isa, MatMut::of(c), Mat::of(a), b.view(), store)
    }));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tch::Kind;

    use super::*;
    use crate::testing::{
        assert_close, assert_rounded, bf16, coarse_noise, noise, seeded, with_threads,
    };

    fn operand(
        values: fn(u32, &[usize]) -> Tensor,
        seed: u32,
        [rows, cols]: [usize; 2],
        transposed: bool,
    ) -> Tensor {
        if transposed { values(seed, &[cols, rows]).tr() } else { values(seed, &[rows, cols]) }
    }

    /// A copy of `before` in which `multiply` has written to all columns but the first and last two.
    fn in_window(before: &Tensor, multiply: impl FnOnce(&mut Tensor)) -> Tensor {
        let after = before.copy();
        multiply(&mut after.narrow(1, 1, after.size()[1] - 3));
        after
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn agrees_with_torch_in_every_layout(
            m in prop_oneof![0..70usize, 180..400usize],
            k in prop_oneof![0..40usize, 630..660usize],
            n in prop_oneof![4 => 0..100usize, 1 => 630..660usize],
            transposed: (bool, bool),
            add: bool,
        ) {
            let (a, b) = (operand(noise, 1, [m, k], transposed.0), operand(noise, 2, [k, n], transposed.1));
            let (before, store) = (noise(3, &[m, n + 3]), if add { Store::Add } else { Store::Overwrite });
            let expected = in_window(&before, |c| if add { *c += a.mm(&b) } else { c.copy_(&a.mm(&b)) });
            for isa in Isa::available() {
                assert_close(&in_window(&before, |c| tuned(isa, c, &a, Right::Just(&b), store)), &expected, 2e-6);
            }
        }

        #[test]
        fn bf16_is_summed_in_f32_and_rounded_once(
            m in prop_oneof![4 => 0..70usize, 1 => 190..210usize],
            k in prop_oneof![0..40usize, 1270..1300usize],
            n in 0..100usize,
            transposed: (bool, bool),
            add: bool,
        ) {
            let a = operand(coarse_noise, 1, [m, k], transposed.0);
            let b = operand(coarse_noise, 2, [k, n], transposed.1);
            let (before, store) = (coarse_noise(3, &[m, n + 3]), if add { Store::Add } else { Store::Overwrite });
            let expected = in_window(&before, |c| if add { *c += a.mm(&b) } else { c.copy_(&a.mm(&b)) });
            for isa in Isa::available() {
                let multiply = |c: &mut Tensor| tuned(isa, c, &bf16(&a), Right::Just(&bf16(&b)), store);
                assert_close(&in_window(&before, multiply), &expected, 2e-6);
                assert_rounded(&in_window(&bf16(&before), multiply), &expected);
            }
        }
    }

    #[test]
    fn a_few_rows_get_the_same_bits_from_transposed_weights() {
        let (float, half) = (Kind::Float, Kind::BFloat16);
        let cases =
            [(float, float, 4), (float, float, 676), (half, half, 1352), (half, float, 1352)];
        for (kind, result, depth) in cases {
            let x = noise(1, &[20, depth]).to_kind(kind);
            let w = noise(2, &[112, depth + 6]).to_kind(kind).narrow(1, 2, depth as i64);
            for isa in Isa::available() {
                let product = |rows: i64| {
                    let before = noise(3, &[20, 115]).to_kind(result).narrow(0, 0, rows);
                    in_window(&before, |y| {
                        tuned(
                            isa,
                            y,
                            &x.narrow(0, 0, rows),
                            Right::Transposed(&w),
                            Store::Overwrite,
                        )
                    })
                };
                let together = product(20);
                for (rows, threads) in (1..=9).flat_map(|rows| [(rows, 1), (rows, 3)]) {
                    let some = with_threads(threads, || product(rows));
                    assert!(some.equal(&together.narrow(0, 0, rows)), "{rows} rows");
                }
            }
        }
    }

    #[test]
    fn a_projection_has_the_bits_of_the_product_with_a_transposed_view() {
        for kind in [Kind::Float, Kind::BFloat16] {
            for [rows, depth, outputs] in [[1, 64, 1], [5, 1, 7], [32, 130, 1], [33, 130, 70]] {
                let x = noise(1, &[rows, depth]).to_kind(kind);
                let w = noise(2, &[outputs, depth]).to_kind(kind);
                assert!(project(&x, &w).equal(&matmul(&x, &w.tr())));
            }
        }
    }

    #[test]
    fn a_rows_bits_depend_neither_on_its_neighbours_nor_on_the_threads() {
        for (kind, depth) in [(Kind::Float, 677), (Kind::BFloat16, 1354), (Kind::BFloat16, 577)] {
            let x = noise(1, &[600, depth]).to_kind(kind);
            let w = noise(2, &[131, depth]).to_kind(kind);
            let product = |x: &Tensor| {
                let mut y = Tensor::empty([x.size()[0], 131], tch::kind::FLOAT_CPU);
                tuned(Isa::best(), &mut y, x, Right::Transposed(&w), Store::Overwrite);
                y
            };
            let together = product(&x);
            for (rows, threads) in [(1, 1), (7, 3), (33, 2), (300, 5), (595, 1), (595, 3)] {
                let some = with_threads(threads, || product(&x.narrow(0, 5, rows)));
                assert!(some.equal(&together.narrow(0, 5, rows)));
            }
        }
    }
}
