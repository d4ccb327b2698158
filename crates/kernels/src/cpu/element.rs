//! The dtypes that the tuned kernels read and write. All their arithmetic is in f32.

use tch::Kind;

/// A matrix multiplication steps through its depth in 32-bit *words*: one f32, or two bf16 that are
/// neighbours in depth. Words are moved about as f32, so one packing code serves both.
pub(crate) trait Element: Copy + Send + Sync + 'static {
    const KIND: Kind;
    const PER_WORD: usize = 4 / size_of::<Self>();
    const ZERO: Self;

    fn widen(self) -> f32;
    /// Rounds to the nearest, and ties to even, as torch does.
    fn narrow(value: f32) -> Self;
    /// The word that starts with `first`, and has `second` if there is room.
    fn word(first: Self, second: Self) -> f32;
}

impl Element for f32 {
    const KIND: Kind = Kind::Float;
    const ZERO: Self = 0.0;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn word(first: Self, _: Self) -> f32 {
        first
    }
}

/// The upper half of an f32. The `half` crate's conversions branch, and so do not vectorise.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Bf16(u16);

impl Element for Bf16 {
    const KIND: Kind = Kind::BFloat16;
    const ZERO: Self = Self(0);

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self(((if value.is_nan() { 0x7fc0_0000 } else { rounded }) >> 16) as u16)
    }

    #[inline(always)]
    fn word(first: Self, second: Self) -> f32 {
        f32::from_bits(u32::from(first.0) | u32::from(second.0) << 16)
    }
}

/// Evaluates `$body` with `$T` as the [`Element`] of `$tensor`.
macro_rules! with_element {
    ($tensor:expr, $T:ident => $body:expr) => {
        if $tensor.kind() == tch::Kind::BFloat16 {
            type $T = $crate::cpu::Bf16;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use with_element;

#[cfg(test)]
mod tests {
    use tch::Tensor;

    use super::*;

    #[test]
    fn bf16_rounds_as_torch_does() {
        let around_ties = |high: u32| [0, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low);
        let values: Vec<f32> = (0..1 << 16).flat_map(around_ties).map(f32::from_bits).collect();
        let rounded = Tensor::from_slice(&values).to_kind(Kind::BFloat16).to_kind(Kind::Float);
        for (value, expected) in values.iter().zip(Vec::<f32>::try_from(rounded).unwrap()) {
            let actual = Bf16::narrow(*value).widen();
            assert!(actual == expected || (actual.is_nan() && expected.is_nan()), "{value:e}");
        }
    }
}
