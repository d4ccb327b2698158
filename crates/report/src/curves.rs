//! One metric over any number of steps, in a bounded number of points.

use serde::{Serialize, Serializer};
use serde_json::json;

/// About one point for each pixel of a chart. It is even, so that points merge in pairs.
const MAX_POINTS: usize = 512;

/// Neighbouring values merge into their mean and range, so a single spike still shows.
pub struct Curve {
    points: Vec<Point>,
    /// How many values a full point holds.
    width: usize,
    /// The first and the last finite value, with their steps.
    ends: Option<[(u64, f64); 2]>,
    not_finite: usize,
    first_not_finite: Option<u64>,
}

#[derive(Clone, Copy)]
struct Point {
    last_step: u64,
    values: usize,
    /// How many of the values are finite. `sum`, `low` and `high` cover only those.
    finite: usize,
    sum: f64,
    low: f64,
    high: f64,
}

impl Point {
    fn new(step: u64, value: f64) -> Self {
        let (finite, sum, bound) =
            if value.is_finite() { (1, value, value) } else { (0, 0.0, f64::NAN) };
        Self { last_step: step, values: 1, finite, sum, low: bound, high: bound }
    }

    fn merge(self, later: Self) -> Self {
        Self {
            last_step: later.last_step,
            values: self.values + later.values,
            finite: self.finite + later.finite,
            sum: self.sum + later.sum,
            low: self.low.min(later.low),
            high: self.high.max(later.high),
        }
    }
}

impl Default for Curve {
    fn default() -> Self {
        Self { points: Vec::new(), width: 1, ends: None, not_finite: 0, first_not_finite: None }
    }
}

impl Curve {
    pub fn add(&mut self, step: u64, value: f64) {
        if value.is_finite() {
            self.ends.get_or_insert([(step, value); 2])[1] = (step, value);
        } else {
            self.not_finite += 1;
            self.first_not_finite.get_or_insert(step);
        }
        let point = Point::new(step, value);
        match self.points.last_mut() {
            Some(last) if last.values < self.width => *last = last.merge(point),
            _ => self.points.push(point),
        }
        if self.points.len() > MAX_POINTS {
            let pairs = self.points.chunks(2);
            self.points =
                pairs.filter_map(|two| two.iter().copied().reduce(Point::merge)).collect();
            self.width *= 2;
        }
    }
}

impl Serialize for Curve {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A point with no finite value becomes null, which is a gap in the line.
        let column =
            |pick: fn(&Point) -> f64| Vec::from_iter(self.points.iter().map(pick).map(short));
        let is_merged = self.width > 1;
        json!({
            "steps": Vec::from_iter(self.points.iter().map(|point| point.last_step)),
            "means": column(|point| point.sum / point.finite as f64),
            "lows": is_merged.then(|| column(|point| point.low)),
            "highs": is_merged.then(|| column(|point| point.high)),
            "width": self.width,
            "ends": self.ends,
            "sum": self.points.iter().map(|point| point.sum).sum::<f64>(),
            "count": self.points.iter().map(|point| point.finite).sum::<usize>(),
            "notFinite": self.not_finite,
            "firstNotFinite": self.first_not_finite,
        })
        .serialize(serializer)
    }
}

/// Six digits are more than a chart shows, and take a third of the room.
fn short(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(values: impl IntoIterator<Item = f64>) -> serde_json::Value {
        let mut curve = Curve::default();
        (1..).zip(values).for_each(|(step, value)| curve.add(step, value));
        json!(curve)
    }

    #[test]
    fn a_short_curve_keeps_each_step_and_its_gaps() {
        let curve = drawn([1.0 / 3.0, f64::NAN, 2.0, f64::INFINITY]);
        assert_eq!(curve["steps"], json!([1, 2, 3, 4]));
        assert_eq!(curve["means"], json!([0.333333, null, 2.0, null]));
        assert_eq!(curve["ends"], json!([[1, 1.0 / 3.0], [3, 2.0]]));
        assert_eq!([&curve["notFinite"], &curve["firstNotFinite"]], [2, 2]);
    }

    #[test]
    fn a_long_curve_is_bounded_and_keeps_its_sum_and_its_spike() {
        let curve = drawn((1..=100_000).map(|step| if step == 70_000 { 257.0 } else { 1.0 }));
        assert_eq!(curve["width"], 256);
        assert_eq!(curve["steps"].as_array().unwrap().len(), 391);
        assert_eq!([&curve["steps"][273], &curve["steps"][390]], [70_144, 100_000]);
        assert_eq!(["lows", "means", "highs"].map(|name| &curve[name][273]), [1.0, 2.0, 257.0]);
        assert_eq!(curve["sum"], 100_256.0);
    }
}
