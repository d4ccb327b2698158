//! The one version of each plug-in file that a start uses, whichever process reads it and when.
//!
//! A host offers each file that it reads, and goes on with the bytes that it is answered.
//! `python/ferl/_host/sources.py` decides which files are the user's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Its clones share their files.
#[derive(Clone)]
pub struct Sources {
    files: Arc<Mutex<BTreeMap<PathBuf, Source>>>,
    /// When the start began, in seconds since 1970.
    started_s: f64,
    /// On another node than the driver's, what answers in their place.
    driver: Arc<OnceLock<Box<Answer>>>,
}

type Answer = dyn Fn(&str) -> String + Send + Sync;

/// A plug-in's file, as it was when it was first read. It has no `Debug`, which would print secrets.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub kind: SourceKind,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceKind {
    /// A Python module.
    Code,
    /// A YAML or JSON file of tools, interactions or agents. It may hold secrets.
    Config,
}

/// What a host asks of the sources.
#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
enum Question {
    Paths,
    Pin { path: PathBuf, offer: Option<Source> },
}

impl Default for Sources {
    fn default() -> Self {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { files: Arc::default(), started_s: since_1970.as_secs_f64(), driver: Arc::default() }
    }
}

impl Sources {
    /// Every file so far. A path is relative to the working directory if it lies in it, and
    /// otherwise absolute. It never has a `..`.
    ///
    /// Once the plug-ins are loaded, only a module whose name is computed can still be added.
    pub fn files(&self) -> BTreeMap<PathBuf, Source> {
        self.lock().clone()
    }

    /// Passes every later question on to the driver's sources. Only the first call counts.
    pub fn defer_to(&self, driver: impl Fn(&str) -> String + Send + Sync + 'static) {
        let _ = self.driver.set(Box::new(driver));
    }

    /// Answers a host's question. Both are JSON.
    pub fn answer(&self, question: &str) -> String {
        if let Some(ask_driver) = self.driver.get() {
            return ask_driver(question);
        }
        let mut files = self.lock();
        let answer = match serde_json::from_str(question) {
            Ok(Question::Paths) => {
                serde_json::to_string(&(self.started_s, Vec::from_iter(files.keys())))
            }
            Ok(Question::Pin { path, offer: Some(offer) }) => {
                serde_json::to_string(&files.entry(path).or_insert(offer).bytes)
            }
            Ok(Question::Pin { path, offer: None }) => {
                serde_json::to_string(&files.get(&path).map(|source| &source.bytes))
            }
            Err(error) => Err(error),
        };
        // An empty answer is no JSON, so the host raises an exception.
        answer.unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Source>> {
        self.files.lock().expect("reading and adding files does not panic")
    }
}
