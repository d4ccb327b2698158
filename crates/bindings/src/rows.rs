//! The rows of a Python program, and of a `data.custom_cls` dataset.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferl_base::Result;
use ferl_data::{MemoryRows, Row, RowSource};
use pyo3::prelude::*;

use crate::errors::{attached, malformed};

/// What `ferl._rows.hand_over` returns.
#[derive(FromPyObject)]
pub enum GivenRows {
    Json(String),
    Lazy(PyRows),
}

impl GivenRows {
    /// `name` takes the place of a file's name in messages.
    pub fn open(self, name: &str) -> Result<Arc<dyn RowSource>> {
        Ok(match self {
            Self::Json(text) => {
                Arc::new(MemoryRows::new(name, serde_json::from_str(&text).map_err(malformed)?))
            }
            Self::Lazy(rows) => Arc::new(rows),
        })
    }
}

/// A `ferl._rows.LazyRows`.
#[derive(FromPyObject)]
pub struct PyRows {
    name: String,
    length: usize,
    folder: PathBuf,
    /// Takes an index and its location, and returns the row as JSON.
    row: Py<PyAny>,
}

impl RowSource for PyRows {
    fn len(&self) -> usize {
        self.length
    }

    fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        let read = |&index: &usize| {
            let arguments = (index, self.locate(index));
            let text: String = attached(|py| self.row.bind(py).call1(arguments)?.extract())?;
            serde_json::from_str(&text).map_err(malformed)
        };
        indices.iter().map(read).collect()
    }

    fn locate(&self, index: usize) -> String {
        format!("{}, row {}", self.name, index + 1)
    }

    fn folder(&self, _index: usize) -> &Path {
        &self.folder
    }
}
