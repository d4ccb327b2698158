//! Tests of resolution as a whole, and the generator of the manual's page.

mod asynchrony;
mod files;
mod fuzz;
mod manual;
mod mistakes;
mod overrides;
mod secrets;
mod vagen;
mod verl;

use ferl_base::Problem;

use crate::{Command, Resolved, Settings, Sources, resolve};

/// `model.path=m`, and then the arguments in `line`.
fn sources(line: &str) -> Sources {
    let arguments = ["model.path=m"].into_iter().chain(line.split_whitespace());
    Sources { overrides: arguments.map(str::to_owned).collect(), ..Sources::default() }
}

fn with_recipe(recipe: &str, line: &str) -> Sources {
    Sources { recipe: Some(recipe.into()), ..sources(line) }
}

/// Resolves, and checks that the result survives being written out and read back.
#[track_caller]
fn resolved<T: Command + PartialEq + std::fmt::Debug>(sources: &Sources) -> Resolved<T> {
    let resolved = resolve::<T>(sources).unwrap_or_else(|error| panic!("{error}"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, resolved.to_yaml()).unwrap();
    let again = resolve::<T>(&Sources { file: Some(file.path().into()), ..Sources::default() });
    assert_eq!(again.unwrap_or_else(|error| panic!("{error}")).settings, resolved.settings);
    resolved
}

#[track_caller]
fn settings(line: &str) -> Settings {
    resolved(&sources(line)).settings
}

#[track_caller]
fn only_problem(sources: &Sources) -> Problem {
    let error = resolve::<Settings>(sources).expect_err("these settings are wrong");
    assert_eq!(error.problems().len(), 1, "{error}");
    error.problems()[0].clone()
}

/// Asserts that there is one problem, and that its text holds each of `parts`.
#[track_caller]
fn assert_problem(sources: &Sources, parts: &[&str]) {
    let text = only_problem(sources).to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} not all in:\n{text}");
}
