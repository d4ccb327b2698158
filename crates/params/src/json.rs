//! The JSON files of a model's folder.

use std::fs;
use std::num::NonZeroU32;
use std::path::Path;

use ferl_base::{Error, IoContext, Problems, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub type Object = Map<String, Value>;

pub fn read(path: &Path) -> Result<Object> {
    let text = fs::read_to_string(path).at(path, "read the file")?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        Error::new(
            path.display(),
            format!("is not a JSON object: {error}"),
            "fix the file, or download it again",
        )
    })
}

pub(crate) fn write(path: &Path, object: &Object) -> Result<()> {
    fs::write(path, format!("{:#}\n", Value::from(object.clone()))).at(path, "write the file")
}

/// An object whose errors name its file and the field.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub path: &'a Path,
    pub object: &'a Object,
}

impl Fields<'_> {
    /// `None` if the field is absent or null.
    pub fn get<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.object.get(name) else {
            return Ok(None);
        };
        serde_json::from_value(value.clone()).map_err(|error| {
            self.error(format!("`{name}` cannot be read: {error}"), "correct that field")
        })
    }

    pub fn require<T: DeserializeOwned>(self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.error(format!("`{name}` is missing"), "add that field"))
    }

    /// A positive integer. Without a `default`, the field is required.
    pub fn size(self, name: &str, default: Option<usize>) -> Result<usize> {
        match (self.get::<NonZeroU32>(name)?, default) {
            (None, Some(default)) => Ok(default),
            _ => Ok(self.require::<NonZeroU32>(name)?.get() as usize),
        }
    }

    /// A positive number, which is 1 if the field is absent or null.
    pub fn factor(self, name: &str) -> Result<f64> {
        match self.get(name)?.unwrap_or(1.0) {
            factor if factor > 0.0 => Ok(factor),
            factor => {
                Err(self.error(format!("`{name}` is {factor}, not positive"), "correct that field"))
            }
        }
    }

    /// False if the field is absent or null.
    pub fn flag(self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// Refuses a field that is set to anything but `supported`.
    pub fn allow_only(self, name: &str, supported: &[Value], remedy: &str) -> Result<()> {
        let is_same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.object.get(name) {
            Some(value)
                if !value.is_null() && !supported.iter().any(|other| is_same(value, other)) =>
            {
                Err(self.error(format!("`{name}` is {value}, which ferl does not support"), remedy))
            }
            _ => Ok(()),
        }
    }

    /// Refuses each field that is not `known`, unless it is switched off: null, false or empty.
    pub fn refuse_unknown(self, is_known: impl Fn(&str) -> bool, remedy: &str) -> Result<()> {
        let off = [json!(false), json!([]), json!({})];
        let mut problems = Problems::default();
        for name in self.object.keys().filter(|name| !is_known(name)) {
            problems.check(self.allow_only(name, &off, remedy));
        }
        problems.finish()
    }

    pub fn error(self, cause: String, remedy: &str) -> Error {
        Error::new(self.path.display(), cause, remedy)
    }
}
