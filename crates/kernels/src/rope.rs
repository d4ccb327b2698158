use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::with_element;
use crate::flops::kernel_span;
use crate::types::{Heads, Rotation};

/// Rotates the queries and keys in the projections `x`, in place.
pub fn rotate(x: &mut Tensor, heads: Heads, rotation: &Rotation) {
    let _span = kernel_span("RoPE");
    assert!(2 * rotation.cos.size()[1] as usize <= heads.width, "more angles than pairs");
    match Backend::of(x) {
        Backend::Cpu(isa) => with_element!(x, T => tuned::rotate::<T>(isa, x, heads, rotation)),
        Backend::Plain => plain::rotate(x, heads, rotation),
    }
}

mod plain {
    use tch::Tensor;

    use super::{Heads, Rotation};

    pub fn rotate(x: &mut Tensor, heads: Heads, rotation: &Rotation) {
        let (count, width) = ((heads.query + heads.key_value) as i64, heads.width as i64);
        let (by_head, half) =
            (x.narrow(1, 0, count * width).unflatten(1, [count, width]), rotation.cos.size()[1]);
        let mut pairs = by_head.narrow(2, 0, 2 * half).unflatten(2, [2, half]);
        let (low, high) = (pairs.select(2, 0), pairs.select(2, 1));
        let (cos, sin) = (rotation.cos.unsqueeze(1), rotation.sin.unsqueeze(1));
        pairs.copy_(&Tensor::stack(&[&low * &cos - &high * &sin, high * cos + low * sin], 2));
    }
}

mod tuned {
    use tch::Tensor;

    use super::{Heads, Rotation};
    use crate::cpu::{Element, Isa, for_each, rows_per_task, values, values_mut};

    pub fn rotate<T: Element>(isa: Isa, x: &mut Tensor, heads: Heads, rotation: &Rotation) {
        let (width, half) = (x.size()[1] as usize, rotation.cos.size()[1] as usize);
        let rows = rows_per_task(width);
        let angles = values::<f32>(&rotation.cos)
            .chunks(rows * half)
            .zip(values::<f32>(&rotation.sin).chunks(rows * half));
        for_each(values_mut::<T>(x).chunks_mut(rows * width).zip(angles), |(x, (cos, sin))| {
            isa.run(
                #[inline(always)]
                || {
                    for ((row, cos), sin) in
                        x.chunks_mut(width).zip(cos.chunks(half)).zip(sin.chunks(half))
                    {
                        for head in row.chunks_mut(heads.width).take(heads.query + heads.key_value)
                        {
                            let (low, high) = head[..2 * half].split_at_mut(half);
                            for ((low, high), (cos, sin)) in
                                low.iter_mut().zip(high).zip(cos.iter().zip(sin))
                            {
                                let (a, b) = (low.widen(), high.widen());
                                (*low, *high) =
                                    (T::narrow(a * cos - b * sin), T::narrow(b * cos + a * sin));
                            }
                        }
                    }
                },
            );
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cpu::{Bf16, Isa};
    use crate::testing::{assert_close, assert_rounded, bf16, coarse_noise, noise, seeded};

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn agrees_with_its_twin_and_is_undone_by_its_transpose(
            rows in 1..200usize, half in 1..40usize, query in 1..5usize,
            unturned in prop_oneof![Just(0), 1..9usize],
        ) {
            let heads = Heads { value_width: 3, ..Heads::new(query, 1, 2 * half + unturned) };
            let x = coarse_noise(1, &[rows, heads.qkv_width()]);
            let angles = noise(2, &[rows, half]);
            let rotation = Rotation { cos: angles.cos(), sin: angles.sin() };
            let mut expected = x.copy();
            plain::rotate(&mut expected, heads, &rotation);
            for isa in Isa::available() {
                let mut actual = x.copy();
                tuned::rotate::<f32>(isa, &mut actual, heads, &rotation);
                assert_close(&actual, &expected, 1e-6);
                tuned::rotate::<f32>(isa, &mut actual, heads, &rotation.transposed());
                assert_close(&actual, &x, 1e-6);
                let mut narrow = bf16(&x);
                tuned::rotate::<Bf16>(isa, &mut narrow, heads, &rotation);
                assert_rounded(&narrow, &expected);
            }
        }
    }
}
