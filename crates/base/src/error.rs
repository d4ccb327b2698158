use std::fmt;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One thing that is wrong, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// Where to look: a key, a file, or a file and row.
    pub subject: String,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(
        subject: impl fmt::Display,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { subject: subject.to_string(), cause: cause.into(), remedy: remedy.into() }
    }

    /// A failure that the user cannot have caused.
    pub fn internal(subject: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::new(
            subject,
            cause.to_string(),
            "this is a fault in ferl; please report it with the command that you ran",
        )
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n  hint: {}", self.subject, self.cause, self.remedy)
    }
}

/// One or more problems, reported together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Vec<Problem>);

impl Error {
    pub fn new(
        subject: impl fmt::Display,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Problem::new(subject, cause, remedy).into()
    }

    /// See [`Problem::internal`].
    pub fn internal(subject: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Problem::internal(subject, cause).into()
    }

    pub fn problems(&self) -> &[Problem] {
        &self.0
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Error {}

/// Gathers the problems of independent checks, so that one run reports them all.
#[derive(Debug, Default)]
pub struct Problems(Vec<Problem>);

impl Problems {
    pub fn add(&mut self, error: impl Into<Error>) {
        for problem in error.into().0 {
            if !self.0.contains(&problem) {
                self.0.push(problem);
            }
        }
    }

    /// The value of a check that passed. A failure is recorded instead.
    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add(error)).ok()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finish(self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { Err(Error(self.0)) }
    }
}

/// Gives an I/O error its path and a remedy that fits its kind.
pub trait IoContext<T> {
    /// `action` completes "cannot ...", as in `"read the dataset"`.
    fn at(self, path: &Path, action: &str) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn at(self, path: &Path, action: &str) -> Result<T> {
        use io::ErrorKind::*;
        self.map_err(|error| {
            let remedy = match error.kind() {
                NotFound => "check the path; a relative one starts at the working directory",
                PermissionDenied | ReadOnlyFilesystem => {
                    "change its permissions, or choose another place"
                }
                StorageFull | QuotaExceeded => "free some disk space and run the command again",
                IsADirectory => "name a file, not a folder",
                NotADirectory | AlreadyExists => "a file is in the way; choose another place",
                UnexpectedEof | InvalidData => "the file is damaged; copy or download it again",
                _ => "check the file and its disk, then run the command again",
            };
            Error::new(path.display(), format!("cannot {action}: {error}"), remedy)
        })
    }
}

/// The message of a caught panic, without the C++ stack that libtorch appends.
pub fn panic_text(payload: &(dyn std::any::Any + Send)) -> String {
    let text = (payload.downcast_ref::<String>().map(String::as_str))
        .or(payload.downcast_ref::<&str>().copied())
        .unwrap_or("an unknown panic");
    let text = text.trim_start_matches("called `Result::unwrap()` on an `Err` value: ");
    let message = text.split("Exception raised from").next().unwrap_or(text);
    message.trim_end_matches("\\n").trim_end().to_owned()
}

/// Whether the text of one of libtorch's errors says that an allocation failed.
pub fn is_out_of_memory(text: &str) -> bool {
    ["out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED"]
        .iter()
        .any(|words| text.contains(words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn problems_are_reported_together_and_once() {
        let mut problems = Problems::default();
        assert_eq!(problems.check(Ok(3)), Some(3));
        for key in ["a", "b", "a"] {
            problems.add(Problem::new(key, "is wrong", "fix it"));
        }
        assert_eq!(
            problems.finish().unwrap_err().to_string(),
            "a: is wrong\n  hint: fix it\nb: is wrong\n  hint: fix it"
        );
    }
}
