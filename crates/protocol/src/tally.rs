//! Metrics that can be gathered in parts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Metrics of some rows of one mini-batch. Merged tallies give the same figures for any split.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally(BTreeMap<String, Figure>);

/// How a metric sums up its observations. Each is 0 when there are none.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Statistic {
    Sum,
    Mean,
    Max,
    Min,
    /// The population's standard deviation.
    Deviation,
    /// Kish's effective sample size of weights, as a share of their number.
    EffectiveShare,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Figure {
    statistic: Statistic,
    count: u64,
    /// The extreme for `Max` and `Min`, and the sum for the rest.
    total: f64,
    squares: f64,
}

impl Tally {
    pub fn merge(&mut self, other: Tally) {
        for (name, figure) in other.0 {
            self.include(name, figure);
        }
    }

    /// The figures, under verl's metric names.
    pub fn finish(&self) -> BTreeMap<String, f64> {
        self.0.iter().map(|(name, figure)| (name.clone(), figure.value())).collect()
    }

    pub fn add(
        &mut self,
        name: impl Into<String>,
        statistic: Statistic,
        values: impl IntoIterator<Item = f64>,
    ) {
        let none = Figure { statistic, count: 0, total: 0.0, squares: 0.0 };
        let figure = values
            .into_iter()
            .map(|value| Figure { count: 1, total: value, squares: value * value, ..none })
            .fold(none, Figure::merged);
        self.include(name.into(), figure);
    }

    /// Records the share of `flags` that are true.
    pub fn add_share(&mut self, name: impl Into<String>, flags: impl IntoIterator<Item = bool>) {
        self.add(name, Statistic::Mean, flags.into_iter().map(f64::from));
    }

    /// Records `PREFIX/mean`, `PREFIX/max` and `PREFIX/min`.
    pub fn add_range(&mut self, prefix: &str, values: &[f64]) {
        use Statistic::{Max, Mean, Min};
        for (suffix, statistic) in [("mean", Mean), ("max", Max), ("min", Min)] {
            self.add(format!("{prefix}/{suffix}"), statistic, values.iter().copied());
        }
    }

    /// Records a value that is the same in every tally of the mini-batch.
    pub fn set(&mut self, name: impl Into<String>, value: f64) {
        self.add(name, Statistic::Max, [value]);
    }

    fn include(&mut self, name: String, figure: Figure) {
        self.0
            .entry(name)
            .and_modify(|earlier| *earlier = earlier.merged(figure))
            .or_insert(figure);
    }
}

impl Figure {
    fn merged(self, other: Self) -> Self {
        let total = match self.statistic {
            _ if self.count == 0 => other.total,
            _ if other.count == 0 => self.total,
            Statistic::Max => self.total.max(other.total),
            Statistic::Min => self.total.min(other.total),
            _ => self.total + other.total,
        };
        Self {
            count: self.count + other.count,
            total,
            squares: self.squares + other.squares,
            ..self
        }
    }

    fn value(&self) -> f64 {
        let count = self.count.max(1) as f64;
        let (mean, mean_square) = (self.total / count, self.squares / count);
        let value = match self.statistic {
            Statistic::Sum | Statistic::Max | Statistic::Min => self.total,
            Statistic::Mean => mean,
            Statistic::Deviation => (mean_square - mean * mean).max(0.0).sqrt(),
            Statistic::EffectiveShare if mean_square == 0.0 => 0.0,
            Statistic::EffectiveShare => mean * mean / mean_square,
        };
        // Negating a zero gives -0.0, which would be logged with its sign.
        value + 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::Statistic::*;
    use super::*;

    #[test]
    fn parts_merge_into_the_figure_of_the_whole() {
        let expected = [
            (Sum, -8.0),
            (Mean, -2.0),
            (Max, -1.0),
            (Min, -3.0),
            (Deviation, 1.0),
            (EffectiveShare, 0.8),
        ];
        for (statistic, figure) in expected {
            let mut whole = Tally::default();
            for values in [&[][..], &[-1.0], &[], &[-3.0, -1.0, -3.0]] {
                let mut part = Tally::default();
                part.add("x", statistic, values.iter().copied());
                assert!(!values.is_empty() || part.finish()["x"] == 0.0);
                whole.merge(part);
            }
            assert_eq!(whole.finish()["x"], figure, "{statistic:?}");
        }
    }
}
