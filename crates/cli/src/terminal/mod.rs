//! Shows a run. Step lines and results go to standard output, and all else to standard error.

mod bar;
mod text;

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use console::Style;
use ferl_base::Error;
use ferl_train::{Metrics, Progress, Reporter, Summary, ValidationSample};

use bar::Bar;

/// Standard output or standard error, wherever the program has sent it.
pub trait Stream: Send + Sync {
    /// Writes and flushes. A stream that is closed loses the text, and the run goes on.
    fn write(&self, text: &str);
    fn is_terminal(&self) -> bool;
}

pub struct Terminal {
    out: Output,
    err: Output,
    bar: Bar,
    shows_steps: AtomicBool,
}

struct Output {
    stream: Box<dyn Stream>,
    is_terminal: bool,
    has_colour: bool,
}

impl Output {
    fn new(stream: Box<dyn Stream>) -> Self {
        let is_terminal = stream.is_terminal();
        let is_refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self { stream, is_terminal, has_colour: is_terminal && !is_refused && !console::is_dumb() }
    }

    fn paint(&self, style: Style, text: impl Display) -> String {
        let style = style.force_styling(self.has_colour);
        style.apply_to(text).to_string()
    }
}

impl Terminal {
    pub fn new(out: Box<dyn Stream>, err: Box<dyn Stream>) -> Self {
        let (out, err) = (Output::new(out), Output::new(err));
        Self { bar: Bar::new(err.is_terminal), out, err, shows_steps: AtomicBool::new(true) }
    }

    /// Removes the progress bar for good.
    pub fn finish(&self) {
        self.bar.finish();
    }

    /// Keeps standard output for the command's result.
    pub(crate) fn hide_steps(&self) {
        self.shows_steps.store(false, Ordering::Relaxed);
    }

    pub(crate) fn print(&self, text: &str) {
        self.write(&self.out, text);
    }

    pub(crate) fn error(&self, error: &Error) {
        for problem in error.problems() {
            let cause = format!("{}: {}", problem.subject, problem.cause);
            self.labelled("error:", Style::new().red().bold(), &cause);
            self.labelled("hint:", Style::new().cyan().bold(), &problem.remedy);
        }
    }

    /// Help, the version, or a mistake in the command line.
    pub(crate) fn usage(&self, usage: &clap::Error) {
        let output = if usage.use_stderr() { &self.err } else { &self.out };
        let text = usage.render();
        let text = if output.has_colour { text.ansi().to_string() } else { text.to_string() };
        self.write(output, &ferl_config::scrub(&text));
    }

    fn labelled(&self, label: &str, style: Style, message: &str) {
        let (label, message) = (self.err.paint(style, label), text::block(message, 2));
        self.write(&self.err, &format!("{label} {message}"));
    }

    /// Lines of a topic and its text, in two columns. A topic that repeats is named once.
    fn table<'a>(&self, rows: impl Iterator<Item = (&'a str, &'a str)> + Clone) {
        let width = rows.clone().map(|(topic, _)| topic.len()).max();
        let Some(width) = width else { return };
        let (mut table, mut previous) = (String::new(), "");
        for (topic, line) in rows {
            let shown = if topic == previous { "" } else { topic };
            let shown = (self.err).paint(Style::new().bold(), format!("{shown:width$}"));
            table += &format!("{shown}  {}\n", text::block(line, width + 2));
            previous = topic;
        }
        self.write(&self.err, &table);
    }

    fn write(&self, output: &Output, text: &str) {
        let end = if text.ends_with('\n') { "" } else { "\n" };
        (self.bar).suspend(|| output.stream.write(&format!("{text}{end}")));
    }
}

impl Reporter for Terminal {
    fn summary(&self, summary: &Summary) {
        self.table(summary.lines.iter().map(|(topic, line)| (*topic, &**line)));
        if let Some(settings) = &summary.settings {
            self.print(settings);
        }
    }

    fn progress(&self, progress: Progress) {
        self.bar.show(progress);
    }

    fn step(&self, step: u64, metrics: &Metrics) {
        if !self.shows_steps.load(Ordering::Relaxed) {
            return;
        }
        if !self.out.is_terminal {
            return self.print(&text::verl_line(step, metrics));
        }
        let mut line = (self.out).paint(Style::new().bold(), format!("step {step:<4}"));
        for (label, value) in text::main_figures(metrics) {
            line += &format!("  {} {value}", self.out.paint(Style::new().dim(), label));
        }
        self.print(line.trim_end());
    }

    fn samples(&self, step: u64, samples: &[ValidationSample]) {
        for (index, sample) in samples.iter().enumerate() {
            let score = sample.score.map_or("none".into(), text::number);
            let heading = format!("{} at step {step}, score {score}", index + 1);
            let rows =
                [("sample", &*heading), ("input", &sample.input), ("output", &sample.output)];
            self.table(rows.into_iter());
        }
    }

    fn note(&self, text: &str) {
        self.write(&self.err, &text::block(text, 0));
    }

    fn warn(&self, text: &str) {
        self.labelled("warning:", Style::new().yellow().bold(), text);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;

    #[derive(Clone, Default)]
    struct Pipe(Arc<Mutex<String>>);

    impl Stream for Pipe {
        fn write(&self, text: &str) {
            self.0.lock().unwrap().push_str(text);
        }

        fn is_terminal(&self) -> bool {
            false
        }
    }

    /// What reaches standard output and standard error.
    fn shown(show: impl FnOnce(&Terminal)) -> [String; 2] {
        let pipes = [Pipe::default(), Pipe::default()];
        let [out, err] = pipes.clone().map(Box::new);
        show(&Terminal::new(out, err));
        pipes.map(|pipe| pipe.0.lock().unwrap().clone())
    }

    #[test]
    fn the_summary_is_aligned_and_the_settings_can_be_redirected() {
        let lines = [("model", "tiny"), ("data", "a\nb"), ("data", "c")];
        let summary = Summary {
            lines: lines.map(|(topic, line)| (topic, line.into())).into(),
            settings: Some("a: 1\n".into()),
        };
        assert_eq!(
            shown(|terminal| terminal.summary(&summary)),
            ["a: 1\n", "model  tiny\ndata   a\n       b\n       c\n"]
        );
    }

    #[test]
    fn a_models_text_cannot_steer_the_terminal_or_forge_a_line() {
        let sample = ValidationSample {
            input: "\x1b[2Jhi".into(),
            output: "a\rb\nerror: \u{9b}\u{202e}".into(),
            score: Some(1.0),
        };
        let expected = "sample  1 at step 3, score 1.000\ninput   \\u{1b}[2Jhi\n\
                        output  a\\rb\n        error: \\u{9b}\\u{202e}\n";
        assert_eq!(shown(|terminal| terminal.samples(3, &[sample])), ["", expected]);
    }

    #[test]
    fn an_error_has_a_hint() {
        let error = Error::new("a.key", "is wrong", "fix it");
        assert_eq!(
            shown(|terminal| terminal.error(&error)),
            ["", "error: a.key: is wrong\nhint: fix it\n"]
        );
    }
}
