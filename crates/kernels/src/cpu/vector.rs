//! One SIMD register of floats, for each instruction set.

use super::element::Element;
use super::isa::{Isa, Level};

/// # Safety
///
/// Callers run only on a CPU that has the implementing type's instructions, and pass pointers
/// that are valid for `LANES` floats, for `count` where there is one, or for a row of four.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// How many registers the CPU has, which bounds a tile's size.
    const REGISTERS: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    /// The lanes from `count` on are zero.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    /// The columns of a matrix [`LANES`, 4], given where each row starts.
    unsafe fn load_columns(row: impl Fn(usize) -> *const f32) -> [Self; 4];
    unsafe fn store(self, to: *mut f32);
    unsafe fn store_first(self, to: *mut f32, count: usize);
    /// `self * factor + addend`, rounded once.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Of the two bf16 in each lane, the upper one as an f32.
    unsafe fn upper(self) -> Self;
    unsafe fn lower(self) -> Self;
    /// Compiles `body` for these instructions and runs it.
    unsafe fn enable(body: impl FnOnce() -> usize) -> usize;
}

/// How the product of two vectors of words is added to a sum. The contract is [`Vector`]'s.
pub(super) trait MulAdd<V: Vector> {
    /// The multiply-add instructions that one pair of words takes.
    const TERMS: usize = 1;

    #[inline(always)]
    unsafe fn factor(words: V, _term: usize) -> V {
        words
    }

    #[inline(always)]
    unsafe fn mul_add(left: V, right: V, sum: V) -> V {
        // SAFETY: the trait's contract.
        unsafe { left.mul_add(right, sum) }
    }

    #[inline(always)]
    unsafe fn enable(body: impl FnOnce() -> usize) -> usize {
        // SAFETY: the trait's contract.
        unsafe { V::enable(body) }
    }
}

/// Multiplies words that are f32.
pub(super) struct Floats;

impl<V: Vector> MulAdd<V> for Floats {}

/// Multiplies pairs of bf16 as two f32, on a CPU with no instruction for them.
pub(super) struct Halves;

impl<V: Vector> MulAdd<V> for Halves {
    const TERMS: usize = 2;

    #[inline(always)]
    unsafe fn factor(words: V, term: usize) -> V {
        // SAFETY: the trait's contract.
        unsafe { if term == 0 { words.upper() } else { words.lower() } }
    }
}

/// Multiplies pairs of bf16 with AVX-512's dot-product instruction.
#[cfg(target_arch = "x86_64")]
pub(super) struct Dot;

/// A microkernel that is written once for all vectors and all kinds of [word](Element).
pub(super) trait Kernel: Sized {
    /// # Safety
    ///
    /// The CPU has the instructions of `V` and `P`, and the implementing type's conditions hold.
    unsafe fn run<V: Vector, P: MulAdd<V>>(&mut self);

    /// # Safety
    ///
    /// The implementing type's conditions hold.
    #[inline(always)]
    unsafe fn run_on<T: Element>(&mut self, isa: Isa) {
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m512};

        macro_rules! in_floats {
            ($V:ty) => {
                if T::PER_WORD == 1 { self.run::<$V, Floats>() } else { self.run::<$V, Halves>() }
            };
        }
        // SAFETY: `isa` proves the instructions.
        unsafe {
            match isa.level() {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512Bf16 if T::PER_WORD == 2 => self.run::<__m512, Dot>(),
                #[cfg(target_arch = "x86_64")]
                Level::Avx512Bf16 | Level::Avx512 => in_floats!(__m512),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => in_floats!(__m256),
                Level::Portable => in_floats!([f32; 8]),
                #[cfg(test)]
                Level::WidePortable => in_floats!([f32; 16]),
            }
        }
    }
}

const UPPER_HALF: u32 = 0xffff_0000;

/// Writes methods, each of which is one expression under the trait's contract.
macro_rules! methods {
    ($(fn $name:ident($($arguments:tt)*) $(-> $output:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($arguments)*) $(-> $output)? {
            // SAFETY: the trait's contract.
            unsafe { $body }
        }
    )*};
}

impl<const LANES: usize> Vector for [f32; LANES] {
    const LANES: usize = LANES;
    const REGISTERS: usize = 2 * LANES;

    methods! {
        fn splat(value: f32) -> Self = [value; LANES];
        fn load(from: *const f32) -> Self = from.cast::<Self>().read();
        fn load_first(from: *const f32, count: usize) -> Self =
            std::array::from_fn(|i| if i < count { *from.add(i) } else { 0.0 });
        fn load_columns(row: impl Fn(usize) -> *const f32) -> [Self; 4] =
            [0, 1, 2, 3].map(|col| std::array::from_fn(|i| *row(i).add(col)));
        fn store(self, to: *mut f32) = to.cast::<Self>().write(self);
        fn store_first(self, to: *mut f32, count: usize) = to.copy_from(self.as_ptr(), count);
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            std::array::from_fn(|i| self[i].mul_add(factor[i], addend[i]));
        fn upper(self) -> Self = self.map(|word| f32::from_bits(word.to_bits() & UPPER_HALF));
        fn lower(self) -> Self = self.map(|word| f32::from_bits(word.to_bits() << 16));
        fn enable(body: impl FnOnce() -> usize) -> usize = body();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::super::isa::{with_avx2, with_avx512, with_avx512_bf16};
    use super::{Dot, MulAdd, UPPER_HALF, Vector};

    /// Transposes each of the 4 x 4 squares that lie side by side in four registers.
    macro_rules! transposed {
        ($row:ident, $low:ident, $high:ident, $shuffle:ident) => {{
            let (a, b, c, d) = ($row!(0), $row!(1), $row!(2), $row!(3));
            let (ab_low, ab_high) = ($low(a, b), $high(a, b));
            let (cd_low, cd_high) = ($low(c, d), $high(c, d));
            [
                $shuffle::<0x44>(ab_low, cd_low),
                $shuffle::<0xEE>(ab_low, cd_low),
                $shuffle::<0x44>(ab_high, cd_high),
                $shuffle::<0xEE>(ab_high, cd_high),
            ]
        }};
    }

    impl Vector for __m512 {
        const LANES: usize = 16;
        const REGISTERS: usize = 32;

        methods! {
            fn splat(value: f32) -> Self = _mm512_set1_ps(value);
            fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
            fn load_first(from: *const f32, count: usize) -> Self =
                _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from);
            fn load_columns(row: impl Fn(usize) -> *const f32) -> [Self; 4] = {
                macro_rules! joined {
                    ($i:literal) => {{
                        let rows = _mm512_castps128_ps512(_mm_loadu_ps(row($i)));
                        let rows = _mm512_insertf32x4::<1>(rows, _mm_loadu_ps(row($i + 4)));
                        let rows = _mm512_insertf32x4::<2>(rows, _mm_loadu_ps(row($i + 8)));
                        _mm512_insertf32x4::<3>(rows, _mm_loadu_ps(row($i + 12)))
                    }};
                }
                transposed!(joined, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps)
            };
            fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
            fn store_first(self, to: *mut f32, count: usize) =
                _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, self);
            fn mul_add(self, factor: Self, addend: Self) -> Self =
                _mm512_fmadd_ps(self, factor, addend);
            fn upper(self) -> Self = _mm512_and_ps(self, Self::splat(f32::from_bits(UPPER_HALF)));
            fn lower(self) -> Self =
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self)));
            fn enable(body: impl FnOnce() -> usize) -> usize = with_avx512(body);
        }
    }

    impl MulAdd<__m512> for Dot {
        methods! {
            fn mul_add(left: __m512, right: __m512, sum: __m512) -> __m512 = {
                let pairs = std::mem::transmute::<__m512, __m512bh>;
                _mm512_dpbf16_ps(sum, pairs(left), pairs(right))
            };
            fn enable(body: impl FnOnce() -> usize) -> usize = with_avx512_bf16(body);
        }
    }

    /// Eight values from index `8 - count` on are a mask of the first `count` lanes.
    static MASKS: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];

    impl Vector for __m256 {
        const LANES: usize = 8;
        const REGISTERS: usize = 16;

        methods! {
            fn splat(value: f32) -> Self = _mm256_set1_ps(value);
            fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
            fn load_first(from: *const f32, count: usize) -> Self =
                _mm256_maskload_ps(from, _mm256_loadu_si256(MASKS.as_ptr().add(8 - count).cast()));
            fn load_columns(row: impl Fn(usize) -> *const f32) -> [Self; 4] = {
                macro_rules! joined {
                    ($i:literal) => { _mm256_loadu2_m128(row($i + 4), row($i)) };
                }
                transposed!(joined, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps)
            };
            fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
            fn store_first(self, to: *mut f32, count: usize) = _mm256_maskstore_ps(
                to, _mm256_loadu_si256(MASKS.as_ptr().add(8 - count).cast()), self);
            fn mul_add(self, factor: Self, addend: Self) -> Self =
                _mm256_fmadd_ps(self, factor, addend);
            fn upper(self) -> Self = _mm256_and_ps(self, Self::splat(f32::from_bits(UPPER_HALF)));
            fn lower(self) -> Self =
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self)));
            fn enable(body: impl FnOnce() -> usize) -> usize = with_avx2(body);
        }
    }
}
