//! Statistics of plain numbers. Each gives an exact answer for equal values, and 0 for none.

/// The mean of `(value, weight)` pairs.
///
/// It averages distances from the first value. The usual sum rounds, which leaves equal scores a
/// tiny distance from their mean, and dividing by their tiny deviation then magnifies it.
pub(crate) fn weighted_mean(pairs: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let mut pairs = pairs.into_iter().filter(|&(_, weight)| weight != 0.0);
    let Some((origin, mut weights)) = pairs.next() else {
        return 0.0;
    };
    let mut distance = 0.0;
    for (value, weight) in pairs {
        distance += (value - origin) * weight;
        weights += weight;
    }
    origin + distance / weights
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    weighted_mean(values.iter().map(|&value| (value, 1.0)))
}

/// The sample variance, with Bessel's correction.
pub(crate) fn variance(values: &[f64]) -> f64 {
    let centre = mean(values);
    let squares: f64 = values.iter().map(|value| (value - centre).powi(2)).sum();
    squares / (values.len().max(2) - 1) as f64
}

/// The values at which `mask` is true.
pub(crate) fn unmasked<T: Copy>(values: &[T], mask: &[bool]) -> impl Iterator<Item = T> {
    values.iter().zip(mask).filter(|(_, kept)| **kept).map(|(value, _)| *value)
}

/// The inverse of [`unmasked`]: one of `values` at each true position, and 0 elsewhere.
pub(crate) fn spread(values: &mut impl Iterator<Item = f64>, mask: &[bool]) -> Vec<f64> {
    mask.iter().map(|&kept| kept.then(|| values.next()).flatten().unwrap_or(0.0)).collect()
}

pub(crate) fn count_unmasked(mask: &[bool]) -> usize {
    mask.iter().filter(|&&kept| kept).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_have_exactly_their_own_mean_and_no_variance() {
        for value in [0.1, 0.7, 0.95, 6.3, -1e9 / 7.0] {
            for size in 1..20 {
                let values = vec![value; size];
                assert_eq!((mean(&values), variance(&values)), (value, 0.0));
            }
        }
    }

    #[test]
    fn variance_survives_a_large_offset() {
        assert_eq!(variance(&[1e9 + 1.0, 1e9 + 2.0, 1e9 + 3.0]), 1.0);
    }
}
