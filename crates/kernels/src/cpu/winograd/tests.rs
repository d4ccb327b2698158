use proptest::prelude::*;
use tch::{Kind, Tensor};

use super::tile::{NARROW, Shape, WIDE};
use super::*;
use crate::cpu::{Isa, Mat, MatMut, Store};
use crate::testing::{noise, seeded, with_threads};

#[derive(Debug, Clone, Copy)]
struct Method {
    is_repacked: bool,
    shape: Shape,
}

fn methods() -> impl Iterator<Item = Method> {
    let both = |shape| [false, true].map(|is_repacked| Method { is_repacked, shape });
    [NARROW, WIDE].into_iter().flat_map(both)
}

impl Method {
    /// The fastest first. Each shape has a portable one.
    fn isas(self) -> Vec<Isa> {
        Isa::available().into_iter().filter(|&isa| Shape::of(isa) == self.shape).collect()
    }

    fn write(self, isa: Isa, c: &mut Tensor, a: &Tensor, b: &Tensor, store: Store) {
        let (c, a, b) = (MatMut::of(c), Mat::of(a), Mat::of(b));
        match self.is_repacked {
            false => strassen(isa, c, a, b, store),
            true => Repacked::new(isa, b.t()).multiply(c, a, store),
        }
    }

    fn product(self, a: &Tensor, b: &Tensor) -> Tensor {
        let mut c = Tensor::full([a.size()[0], b.size()[1]], f64::NAN, tch::kind::FLOAT_CPU);
        self.write(self.isas()[0], &mut c, a, b, Store::Overwrite);
        c
    }
}

/// The largest error of a value, in roundings of the length of its row times that of its column.
fn roundings(actual: &Tensor, a: &Tensor, b: &Tensor) -> f64 {
    let [a, b] = [a, b].map(|x| x.to_kind(Kind::Double));
    let lengths = a.norm_scalaropt_dim(2, [1], true) * b.norm_scalaropt_dim(2, [0], true);
    let errors = (actual - a.mm(&b)).abs() / lengths.clamp_min(1e-300);
    errors.max().double_value(&[]) / f64::from(f32::EPSILON)
}

const MOST_ROUNDINGS: f64 = 12.0;

fn laid_out(x: Tensor, by_column: bool) -> Tensor {
    if by_column { x.tr().contiguous().tr() } else { x }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn every_shape_and_layout_agrees_with_doubles_and_rounds_alike_in_each_tile(
        m in prop_oneof![1..20usize, 45..140usize],
        k in prop_oneof![2 => 1..40usize, 1 => 310..340usize, 1 => 630..700usize],
        n in prop_oneof![6 => 1..70usize, 1 => 1020..1100usize],
        by_column: (bool, bool),
        add: bool,
    ) {
        let (a, b) = (laid_out(noise(1, &[m, k]), by_column.0), laid_out(noise(2, &[k, n]), by_column.1));
        let (before, store) = (noise(3, &[m, n + 3]), if add { Store::Add } else { Store::Overwrite });
        for method in methods() {
            let (product, isas) = (method.product(&a, &b), method.isas());
            prop_assert!(roundings(&product, &a, &b) < MOST_ROUNDINGS);
            let written = |isa| {
                let after = before.copy();
                method.write(isa, &mut after.narrow(1, 1, n as i64), &a, &b, store);
                after
            };
            let first = written(isas[0]);
            prop_assert!(isas[1..].iter().all(|&isa| written(isa).equal(&first)));
            let expected = before.copy();
            let mut window = expected.narrow(1, 1, n as i64);
            if add { window += product } else { window.copy_(&product) }
            prop_assert!(first.allclose(&expected, 1e-6, 1e-5, false));
        }
    }
}

#[test]
fn a_tiny_row_or_column_is_as_accurate_as_a_huge_one_beside_it() {
    let sizes = |seed, shape: &[usize], decades: f64| (noise(seed, shape) * decades * 1.15).exp();
    // Such rows are in the gradient of the logits, and their squares underflow.
    let a = noise(1, &[70, 576]) * sizes(2, &[70, 1], 15.0) * 1e-12;
    let b = noise(3, &[576, 90]) * sizes(4, &[1, 90], 5.0);
    for method in methods() {
        assert!(roundings(&method.product(&a, &b), &a, &b) < MOST_ROUNDINGS, "{method:?}");
    }
}

#[test]
fn an_outlier_or_an_offset_costs_no_accuracy_and_two_paired_outliers_cost_little() {
    let (plain, b) = (noise(1, &[70, 576]), noise(2, &[576, 90]));
    let with_outliers = |features: i64| {
        let a = plain.copy();
        let _ = a.narrow(1, 280, features).g_mul_scalar_(1e4);
        a
    };
    let cases = [
        (with_outliers(1), MOST_ROUNDINGS),
        (&plain + 9.0, MOST_ROUNDINGS),
        (with_outliers(2), 100.0),
    ];
    for ((a, most), method) in
        cases.iter().flat_map(|case| methods().map(move |method| (case, method)))
    {
        let error = roundings(&method.product(a, &b), a, &b);
        assert!(error < *most, "{method:?}: {error}");
    }
}

#[test]
fn zeros_stay_exact_and_what_is_not_finite_shows() {
    for method in methods() {
        let (a, b) = (noise(1, &[40, 700]), noise(2, &[700, 50]));
        let _ = (a.get(3).zero_(), b.select(1, 20).zero_());
        let c = method.product(&a, &b);
        for line in [c.get(3), c.select(1, 20)] {
            assert_eq!(line.count_nonzero(None).int64_value(&[]), 0);
        }
        for (row, value) in [(3, f64::NAN), (17, f64::INFINITY), (39, f64::NAN)] {
            let _ = a.get(row).get(650).fill_(value);
            assert_eq!(method.product(&a, &b).get(row).isfinite().any().int64_value(&[]), 0);
        }
    }
}

#[test]
fn no_bit_depends_on_the_threads_nor_with_a_repacked_weight_on_other_rows() {
    let (x, w) = (noise(1, &[150, 677]), noise(2, &[831, 677]).tr());
    for method in methods() {
        let together = method.product(&x, &w);
        for (rows, threads) in [(1, 1), (7, 3), (33, 2), (145, 5)] {
            let (first, rows) = if method.is_repacked { (5, rows) } else { (0, 150) };
            let some = with_threads(threads, || method.product(&x.narrow(0, first, rows), &w));
            assert!(some.equal(&together.narrow(0, first, rows)), "{method:?}");
        }
    }
}
