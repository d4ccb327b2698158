//! The [narrow](NARROW) tile.

use super::{B_LANES, Lanes, NARROW, Stream};

/// It is assembly because it needs all sixteen registers, and the compiler then spills some.
#[target_feature(enable = "avx2,fma")]
#[inline]
pub fn multiply<const FETCHES: usize>(
    sums: &mut [[f32; B_LANES]; NARROW.rows],
    a: Lanes<{ NARROW.rows }>,
    b: Lanes<B_LANES>,
    next: &mut Stream,
) {
    let turns = b.steps.len() / NARROW.turn();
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
