//! Metrics, times and untrusted text as the terminal shows them.

use std::time::Duration;

use ferl_train::Metrics;

/// The metrics of a terminal's step line, in order, with their labels.
const MAIN_FIGURES: &[(&str, &str)] = &[
    ("critic/score/mean", "score"),
    ("response_length/mean", "length"),
    ("actor/entropy", "entropy"),
    ("actor/grad_norm", "grad"),
    ("actor/pg_loss", "loss"),
    ("actor/dpo_loss", "loss"),
    ("critic/vf_loss", "critic"),
    ("training/off_policy/trajectory_staleness_worst/mean", "staleness"),
    ("train/loss", "loss"),
    ("train/grad_norm", "grad"),
    ("val/loss", "val loss"),
];

/// Every metric in full, in the form that scripts read from verl's logs.
pub fn verl_line(step: u64, metrics: &Metrics) -> String {
    let pairs = (metrics.iter()).map(|(key, value)| format!(" - {}:{value:?}", inert(key)));
    format!("step:{step}{}", pairs.collect::<String>())
}

/// Labels and values. Those of every step come first and are padded, so that they form columns.
pub fn main_figures(metrics: &Metrics) -> Vec<(String, String)> {
    let padded = |value: f64| format!("{:<6}", number(value));
    let mut figures: Vec<_> = (MAIN_FIGURES.iter())
        .filter_map(|(key, label)| Some((label.to_string(), padded(*metrics.get(*key)?))))
        .collect();
    if let Some(seconds) = metrics.get("timing_s/step") {
        figures.push(("time".into(), format!("{seconds:.1}s")));
    }
    for (key, value) in metrics {
        if let Some(name) = key.strip_prefix("val-core/")
            && !name.ends_with("/std")
        {
            figures.push((format!("val {}", inert(name)), number(*value)));
        }
    }
    figures
}

/// About four digits, and never a false 0.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..10.0 => format!("{value:.3}"),
        10.0..1e3 => format!("{value:.1}"),
        1e3..1e6 => format!("{value:.0}"),
        _ => format!("{value:.0e}"),
    }
}

pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Inert text without secrets, whose further lines are indented. Every message passes through it.
pub fn block(text: &str, indent: usize) -> String {
    let lines: Vec<_> = ferl_config::scrub(text).lines().map(inert).collect();
    lines.join(&format!("\n{:indent$}", ""))
}

/// Escapes whatever would move the cursor, start an escape sequence or reorder the line.
fn inert(text: &str) -> String {
    let mut inert = String::with_capacity(text.len());
    for character in text.chars() {
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_layout || (character.is_control() && character != '\t') {
            inert.extend(character.escape_default());
        } else {
            inert.push(character);
        }
    }
    inert
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_line_is_one_line_and_loses_no_digit() {
        let metrics = [("a/b", 0.1 + 0.2), ("lr", 1e-6), ("x\ny", 2.0)];
        let metrics = metrics.map(|(key, value)| (key.to_owned(), value)).into();
        assert_eq!(
            verl_line(7, &metrics),
            r"step:7 - a/b:0.30000000000000004 - lr:1e-6 - x\ny:2.0"
        );
    }

    #[test]
    fn numbers_and_times_are_short() {
        assert_eq!(
            [0.0, -0.25, 3e-8, 127.54, 4096.2, f64::NAN].map(number),
            ["0", "-0.250", "3e-8", "127.5", "4096", "NaN"]
        );
        assert_eq!(
            [59, 61, 7500].map(Duration::from_secs).map(duration),
            ["59s", "1m 01s", "2h 05m"]
        );
    }
}
