//! The [wide](WIDE) tile.

use std::arch::x86_64::*;

use super::{A_LANES, B_LANES, Lanes, Stream, Sums, WIDE};
use crate::cpu::ahead::prefetch;

/// The sums of `G` groups of `a`.
///
/// Each value of `a` is loaded by the instruction that uses it. On Zen 4 a broadcast of its own
/// would take an adder's turn, which is why a tile is one vector wide.
#[target_feature(enable = "avx512f")]
#[inline(never)]
pub fn multiply<const G: usize>(
    to: &mut [Sums],
    a: [Lanes<A_LANES>; G],
    b: Lanes<B_LANES>,
    next: &mut Stream,
) {
    // SAFETY: a vector is as long as the array.
    let load = |lanes: &[f32; B_LANES]| unsafe { _mm512_loadu_ps(lanes.as_ptr()) };
    // The compiler unrolls no loop that is this long, and would then keep the sums in memory.
    macro_rules! each_group {
        ($group:ident => $body:block) => {
            const { assert!(G <= 3) };
            each_group!($group => $body 0 1 2);
        };
        ($group:ident => $body:block $($index:literal)*) => {
            $(for $group in $index..G.min($index + 1) $body)*
        };
    }
    let b_runs = b.steps.as_chunks::<{ WIDE.run }>().0;
    let mut a_runs = [&[][..]; G];
    let mut sums = [[load(b.paired); A_LANES]; G];
    each_group!(group => {
        a_runs[group] = &a[group].steps.as_chunks::<{ WIDE.run }>().0[..b_runs.len()];
        for (sum, &paired) in sums[group].iter_mut().zip(a[group].paired) {
            *sum = _mm512_add_ps(*sum, _mm512_set1_ps(paired));
        }
    });
    let mut fetched = next.next;
    for (run, [b0, b1, b2]) in b_runs.iter().enumerate() {
        for _ in 0..WIDE.run {
            prefetch(fetched);
            fetched = fetched.wrapping_byte_add(next.pace);
        }
        let (b0, b1, b2) = (load(b0), load(b1), load(b2));
        each_group!(group => {
            let [a0, a1, a2] = &a_runs[group][run];
            for (m, sum) in sums[group].iter_mut().enumerate() {
                let left = _mm512_add_ps(_mm512_set1_ps(a0[m]), b1);
                let right = _mm512_add_ps(_mm512_set1_ps(a1[m]), b0);
                *sum = _mm512_fmadd_ps(left, right, *sum);
                *sum = _mm512_fmadd_ps(_mm512_set1_ps(a2[m]), b2, *sum);
            }
        });
    }
    next.next = fetched;
    each_group!(group => {
        for (to, sum) in to[group].iter_mut().zip(sums[group]) {
            // SAFETY: as above.
            unsafe { _mm512_storeu_ps(to.as_mut_ptr(), sum) };
        }
    });
}
