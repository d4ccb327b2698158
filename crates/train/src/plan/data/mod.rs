//! Where rows come from, and the order in which a run draws them.

mod epochs;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferl_base::{Error, Problem, Problems, Result};
use ferl_config::CustomClass;
use ferl_data::{RowSource, open_files};
use serde_json::Value;

pub(crate) use self::epochs::Epochs;
use crate::Host;

/// A dataset as the user gave it.
pub(crate) struct Rows<'a> {
    /// `train` or `val`.
    pub split: &'static str,
    pub files: &'a [PathBuf],
    pub in_memory: Option<Arc<dyn RowSource>>,
    pub class: &'a CustomClass,
    /// `data.image_key` and `data.video_key`.
    pub media_columns: [&'a str; 2],
}

impl Rows<'_> {
    fn key(&self) -> String {
        format!("data.{}_files", self.split)
    }

    pub fn is_given(&self) -> bool {
        self.in_memory.is_some() || !self.files.is_empty()
    }

    /// `None` if there is nothing to open, or it is a class and no tokenizer could be found for it.
    pub fn open(
        self,
        is_required: bool,
        tokenizer: Option<&Path>,
        settings: &Value,
        host: &dyn Host,
    ) -> Result<Option<Box<dyn RowSource>>> {
        let key = self.key();
        if !self.is_given() {
            let missing = Error::new(
                &key,
                "is not set",
                format!("add {key}=FILE, a Parquet, JSON, JSON Lines or CSV file"),
            );
            return if is_required { Err(missing) } else { Ok(None) };
        }
        if let Some(rows) = self.in_memory {
            return Ok(Some(Box::new(rows)));
        }
        if self.class.path.is_some() {
            return tokenizer
                .map(|folder| host.custom_dataset(self.class, self.files, folder, settings))
                .transpose();
        }
        let mut problems = Problems::default();
        for file in self.files.iter().filter(|file| !file.exists()) {
            let remedy = "check the path; a relative one starts at the working directory";
            problems.add(Problem::new(&key, format!("{} does not exist", file.display()), remedy));
        }
        problems.finish()?;
        open_files(self.files, &self.media_columns).map(Some)
    }
}
