use tch::Tensor;

use crate::backend::Backend;
use crate::cpu::with_element;
use crate::flops::kernel_span;

/// `sum += addend`, for contiguous tensors of one shape and dtype that share no memory.
///
/// torch's own `+=` is slow in decoding: the weights have pushed its dispatcher's code out of the
/// CPU's cache, and fetching that takes longer than the sum.
pub fn add(sum: &mut Tensor, addend: &Tensor) {
    let _span = kernel_span("add");
    debug_assert_eq!(sum.size(), addend.size());
    match Backend::of(sum) {
        Backend::Cpu(isa) => with_element!(sum, T => tuned::add::<T>(isa, sum, addend)),
        Backend::Plain => *sum += addend,
    }
}

mod tuned {
    use tch::Tensor;

    use crate::cpu::{Element, Isa, for_each, rows_per_task, values, values_mut};

    pub fn add<T: Element>(isa: Isa, sum: &mut Tensor, addend: &Tensor) {
        let (sum, addend, task) = (values_mut::<T>(sum), values::<T>(addend), rows_per_task(1));
        assert_eq!(sum.len(), addend.len());
        for_each(sum.chunks_mut(task).zip(addend.chunks(task)), |(sum, addend)| {
            isa.run(
                #[inline(always)]
                || {
                    for (sum, addend) in sum.iter_mut().zip(addend) {
                        *sum = T::narrow(sum.widen() + addend.widen());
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
    use crate::testing::{bf16, noise, seeded};

    proptest! {
        #![proptest_config(seeded(16))]

        #[test]
        fn gives_the_bits_of_torch(rows in 0..400usize, width in 1..300usize) {
            let [a, b] = [1, 2].map(|seed| noise(seed, &[rows, width]));
            for isa in Isa::available() {
                let (mut floats, mut halves) = (a.copy(), bf16(&a));
                tuned::add::<f32>(isa, &mut floats, &b);
                tuned::add::<Bf16>(isa, &mut halves, &bf16(&b));
                assert!(floats.equal(&(&a + &b)) && halves.equal(&(bf16(&a) + bf16(&b))));
            }
        }
    }
}
