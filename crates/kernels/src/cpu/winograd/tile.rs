//! The inner loop.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::{A_LANES, B_LANES};
use crate::cpu::isa::{Isa, Level};

/// Of each run of this many steps of depth, the first two are paired. With more pairs, the loop
/// would wait for its loads.
pub const RUN: usize = 4;
/// Steps in a turn of the loop.
pub const TURN: usize = 2 * RUN;
/// The rows that AVX2 sums in registers at once. A pair takes the other half of the registers.
pub const ROWS: usize = 4;

pub type Sums = [[f32; B_LANES]; A_LANES];

/// One tile's lanes of a [factor](super::operand).
#[derive(Clone, Copy)]
struct Lanes<'a, const N: usize> {
    paired: &'a [f32; N],
    steps: &'a [[f32; N]],
}

/// At least the first `rows` of `sums = a' b`, for two factors, while `next` is fetched.
#[inline(always)]
pub fn multiply(isa: Isa, sums: &mut Sums, rows: usize, a: &[f32], b: &[f32], next: &mut Stream) {
    let (paired, steps) = b.as_chunks().0.split_first().expect("a factor");
    let b = Lanes { paired, steps };
    let (paired, steps) = a.as_chunks().0.split_at(A_LANES / ROWS);
    let a = [0, 1].map(|half| Lanes {
        paired: &paired[half],
        steps: &steps[half * b.steps.len()..][..b.steps.len()],
    });
    #[cfg(target_arch = "x86_64")]
    if matches!(isa.level(), Level::Avx512Bf16 | Level::Avx512) {
        // SAFETY: `isa` proves the instructions.
        return unsafe { with_avx512(sums, a, b, next) };
    }
    for (sums, a) in sums.as_chunks_mut().0.iter_mut().zip(a).take(rows.div_ceil(ROWS)) {
        #[cfg(target_arch = "x86_64")]
        if isa.level() == Level::Avx2 {
            // SAFETY: as above.
            unsafe {
                match next.is_hurried {
                    true => with_avx2::<2>(sums, a, b, next),
                    false => with_avx2::<1>(sums, a, b, next),
                }
            };
            continue;
        }
        portable(sums, a, b);
    }
}

/// Memory that the tiles fetch as they go. It is only ever prefetched, so it may overrun.
pub struct Stream {
    next: *const f32,
    /// Bytes from one fetch to the next, which is at most a line.
    pace: usize,
    /// Whether the rows are so few that the AVX2 tile fetches twice in a run of steps, not once.
    is_hurried: bool,
}

impl Stream {
    /// Paced to cover one factor of `b` while this many `rows` are multiplied by another. Up to 12
    /// rows may cover only half of it, and leave the rest to the CPU's own prefetcher.
    #[inline(always)]
    pub fn new(from: &[f32], rows: usize) -> Self {
        let bytes = RUN * B_LANES * size_of::<f32>();
        let pace = bytes.div_ceil(rows.div_ceil(ROWS).max(RUN));
        Self { next: from.as_ptr(), pace, is_hurried: rows <= 2 * ROWS }
    }
}

/// The same arithmetic as [`with_avx2`].
fn portable(sums: &mut [[f32; B_LANES]; ROWS], a: Lanes<ROWS>, b: Lanes<B_LANES>) {
    for (m, sums) in sums.iter_mut().enumerate() {
        for (n, sum) in sums.iter_mut().enumerate() {
            *sum = a.paired[m] + b.paired[n];
            for (a, b) in a.steps.chunks(RUN).zip(b.steps.chunks(RUN)) {
                *sum = (a[0][m] + b[1][n]).mul_add(a[1][m] + b[0][n], *sum);
                *sum = (2..RUN).fold(*sum, |sum, k| a[k][m].mul_add(b[k][n], sum));
            }
        }
    }
}

/// It is assembly because it needs all sixteen registers, and the compiler then spills some.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
fn with_avx2<const FETCHES: usize>(
    sums: &mut [[f32; B_LANES]; ROWS],
    a: Lanes<ROWS>,
    b: Lanes<B_LANES>,
    next: &mut Stream,
) {
    let turns = b.steps.len() / TURN;
    assert!(turns > 0 && a.steps.len() == b.steps.len());
    // Row `m` is summed in registers `m` and `m + 4`.
    macro_rules! each_row {
        ($($line:literal,)*) => {
            concat!(
                each_row!(@ 0 4 $($line)*), each_row!(@ 1 5 $($line)*),
                each_row!(@ 2 6 $($line)*), each_row!(@ 3 7 $($line)*),
            )
        };
        (@ $low:literal $high:literal $($line:literal)*) => {
            concat!(".irp m,", $low, "\n.irp n,", $high, "\n", $($line, "\n",)* ".endr\n.endr\n")
        };
    }
    // SAFETY: it reads `turns` whole turns of steps and writes only `sums`. Prefetches never fault.
    unsafe {
        std::arch::asm!(
            each_row!(
                r"vbroadcastss ymm14, dword ptr [{a_paired} + 4 * \m]",
                r"vaddps ymm\m, ymm14, [{b_paired}]",
                r"vaddps ymm\n, ymm14, [{b_paired} + 32]",
            ),
            ".p2align 6",
            "2:",
            r".irp k, 0, 4",
            ".rept {fetches}",
            "prefetcht1 [{next}]",
            "add {next}, {pace}",
            ".endr",
            r"vmovups ymm10, [{b} + 64 * \k]",
            r"vmovups ymm11, [{b} + 64 * \k + 32]",
            r"vmovups ymm12, [{b} + 64 * \k + 64]",
            r"vmovups ymm13, [{b} + 64 * \k + 96]",
            each_row!(
                r"vbroadcastss ymm14, dword ptr [{a} + 16 * \k + 4 * \m]",
                r"vbroadcastss ymm15, dword ptr [{a} + 16 * \k + 4 * \m + 16]",
                r"vaddps ymm8, ymm14, ymm12",
                r"vaddps ymm9, ymm15, ymm10",
                r"vfmadd231ps ymm\m, ymm9, ymm8",
                r"vaddps ymm14, ymm14, ymm13",
                r"vaddps ymm15, ymm15, ymm11",
                r"vfmadd231ps ymm\n, ymm15, ymm14",
            ),
            r".irp step, \k+2, \k+3",
            r"vmovups ymm10, [{b} + 64 * (\step)]",
            r"vmovups ymm11, [{b} + 64 * (\step) + 32]",
            each_row!(
                r"vbroadcastss ymm14, dword ptr [{a} + 16 * (\step) + 4 * \m]",
                r"vfmadd231ps ymm\m, ymm14, ymm10",
                r"vfmadd231ps ymm\n, ymm14, ymm11",
            ),
            ".endr",
            ".endr",
            "add {a}, 16 * 8",
            "add {b}, 64 * 8",
            "dec {turns}",
            "jnz 2b",
            each_row!(
                r"vmovups [{sums} + 64 * \m], ymm\m",
                r"vmovups [{sums} + 64 * \m + 32], ymm\n",
            ),
            sums = in(reg) sums.as_mut_ptr(),
            a_paired = in(reg) a.paired.as_ptr(),
            b_paired = in(reg) b.paired.as_ptr(),
            a = inout(reg) a.steps.as_ptr() => _,
            b = inout(reg) b.steps.as_ptr() => _,
            turns = inout(reg) turns => _,
            next = inout(reg) next.next,
            pace = in(reg) next.pace,
            fetches = const FETCHES,
            out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
            out("ymm4") _, out("ymm5") _, out("ymm6") _, out("ymm7") _,
            out("ymm8") _, out("ymm9") _, out("ymm10") _, out("ymm11") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(nostack),
        );
    }
}

/// The same arithmetic for both halves of `a`.
///
/// Each value of `a` is loaded by the instruction that uses it. On Zen 4 a broadcast of its own
/// would take an adder's turn, which is why a tile is one vector wide.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
#[inline]
fn with_avx512(sums: &mut Sums, a: [Lanes<ROWS>; 2], b: Lanes<B_LANES>, next: &mut Stream) {
    let turns = b.steps.len() / TURN;
    assert!(turns > 0 && a.iter().all(|a| a.steps.len() == b.steps.len()));
    // Row `m` is summed in register `m`. It is lane `m & 3` of the half at `a` and `paired`.
    macro_rules! each_row {
        ($($line:literal,)*) => {
            concat!(
                each_row!(@ "{a0}" "{paired0}" "0, 1, 2, 3" $($line)*),
                each_row!(@ "{a1}" "{paired1}" "4, 5, 6, 7" $($line)*),
            )
        };
        (@ $a:literal $paired:literal $rows:literal $($line:literal)*) => {
            concat!(
                ".irp a,", $a, "\n.irp paired,", $paired, "\n.irp m,", $rows, "\n",
                $($line, "\n",)*
                ".endr\n.endr\n.endr\n",
            )
        };
    }
    // SAFETY: it reads `turns` whole turns of steps and writes only `sums`. Prefetches never fault.
    unsafe {
        std::arch::asm!(
            "vmovups zmm12, [{b_paired}]",
            each_row!(r"vaddps zmm\m, zmm12, dword ptr [\paired + 4 * (\m & 3)]{{1to16}}",),
            ".p2align 6",
            "2:",
            r".irp k, 0, 4",
            ".rept 2",
            "prefetcht1 [{next}]",
            "add {next}, {pace}",
            ".endr",
            r"vmovups zmm12, [{b} + 64 * \k]",
            r"vmovups zmm13, [{b} + 64 * \k + 64]",
            r"vmovups zmm14, [{b} + 64 * \k + 128]",
            r"vmovups zmm15, [{b} + 64 * \k + 192]",
            each_row!(
                r"vaddps zmm8, zmm13, dword ptr [\a + 16 * \k + 4 * (\m & 3)]{{1to16}}",
                r"vaddps zmm9, zmm12, dword ptr [\a + 16 * \k + 4 * (\m & 3) + 16]{{1to16}}",
                r"vfmadd231ps zmm\m, zmm8, zmm9",
            ),
            each_row!(
                r"vfmadd231ps zmm\m, zmm14, dword ptr [\a + 16 * \k + 4 * (\m & 3) + 32]{{1to16}}",
            ),
            each_row!(
                r"vfmadd231ps zmm\m, zmm15, dword ptr [\a + 16 * \k + 4 * (\m & 3) + 48]{{1to16}}",
            ),
            ".endr",
            "add {a0}, 16 * 8",
            "add {a1}, 16 * 8",
            "add {b}, 64 * 8",
            "dec {turns}",
            "jnz 2b",
            each_row!(r"vmovups [{sums} + 64 * \m], zmm\m",),
            sums = in(reg) sums.as_mut_ptr(),
            paired0 = in(reg) a[0].paired.as_ptr(),
            paired1 = in(reg) a[1].paired.as_ptr(),
            b_paired = in(reg) b.paired.as_ptr(),
            a0 = inout(reg) a[0].steps.as_ptr() => _,
            a1 = inout(reg) a[1].steps.as_ptr() => _,
            b = inout(reg) b.steps.as_ptr() => _,
            turns = inout(reg) turns => _,
            next = inout(reg) next.next,
            pace = in(reg) next.pace,
            out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _,
            out("zmm4") _, out("zmm5") _, out("zmm6") _, out("zmm7") _,
            out("zmm8") _, out("zmm9") _,
            out("zmm12") _, out("zmm13") _, out("zmm14") _, out("zmm15") _,
            options(nostack),
        );
    }
}
