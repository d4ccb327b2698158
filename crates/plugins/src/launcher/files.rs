//! The one version of each plug-in file that a run uses until it ends, on every host.
//!
//! A host offers each file that it reads, and goes on with the bytes that it is answered.
//! `python/ferl/_host/sources.py` decides which files are the user's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::util::lock;

/// Its clones share their files.
#[derive(Clone)]
pub struct PluginFiles {
    files: Arc<Mutex<BTreeMap<PathBuf, PluginFile>>>,
    /// When this command started, in seconds since 1970.
    started_s: f64,
    /// On a node other than the driver's, the function that forwards each query to the driver.
    driver: Arc<OnceLock<Box<Answer>>>,
}

type Answer = dyn Fn(&str) -> String + Send + Sync;

/// A plug-in's file, as it was when it was first read. It has no `Debug`, which would print secrets.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginFile {
    pub kind: FileKind,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    /// A Python module.
    Code,
    /// A YAML or JSON file of tools, interactions or agents. It may hold secrets.
    Config,
}

/// A host's query: the paths kept so far, or the kept version of one file.
#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
enum Query {
    Paths,
    Pin { path: PathBuf, offer: Option<PluginFile> },
}

impl Default for PluginFiles {
    fn default() -> Self {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { files: Arc::default(), started_s: since_1970.as_secs_f64(), driver: Arc::default() }
    }
}

impl PluginFiles {
    /// Every file so far. A path is relative to the working directory if it lies in it, and
    /// otherwise absolute. It never has a `..`.
    ///
    /// Once the plug-ins are loaded, only a module whose name is computed can still be added.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, PluginFile> {
        lock(&self.files).clone()
    }

    /// Passes every later query on to the driver's files. Only the first call counts.
    pub fn defer_to(&self, driver: impl Fn(&str) -> String + Send + Sync + 'static) {
        let _ = self.driver.set(Box::new(driver));
    }

    /// Answers a host's query. Both are JSON.
    pub fn answer(&self, query: &str) -> String {
        if let Some(ask_driver) = self.driver.get() {
            return ask_driver(query);
        }
        let mut files = lock(&self.files);
        let answer = match serde_json::from_str(query) {
            Ok(Query::Paths) => {
                serde_json::to_string(&(self.started_s, Vec::from_iter(files.keys())))
            }
            Ok(Query::Pin { path, offer: Some(offer) }) => {
                serde_json::to_string(&files.entry(path).or_insert(offer).bytes)
            }
            Ok(Query::Pin { path, offer: None }) => {
                serde_json::to_string(&files.get(&path).map(|source| &source.bytes))
            }
            Err(error) => Err(error),
        };
        // An empty answer is no JSON, so the host raises an exception.
        answer.unwrap_or_default()
    }
}
