//! Takes a JSON object apart, so that every error names its field and no field goes unnoticed.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;

/// The fields that have not been taken yet. One that is null counts as absent.
pub struct Fields {
    /// The object's path, as in `messages[2].`, or empty for the request itself.
    prefix: String,
    left: Map<String, Value>,
}

impl Fields {
    pub fn new(mut left: Map<String, Value>) -> Self {
        left.retain(|_, value| !value.is_null());
        Self { prefix: String::new(), left }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, message: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), message)
    }

    /// The fields of `value`, which was taken from here as `name`.
    pub fn inner(&self, name: &str, value: Value) -> Result<Self, ApiError> {
        let Value::Object(object) = value else {
            return Err(self.invalid(name, "this must be an object"));
        };
        Ok(Self { prefix: self.path(name) + ".", ..Self::new(object) })
    }

    /// The fields of each item of a list, which was taken from here as `name`.
    pub fn each(&self, name: &str, items: Vec<Value>) -> Result<Vec<Self>, ApiError> {
        (items.into_iter().enumerate())
            .map(|(index, item)| self.inner(&format!("{name}[{index}]"), item))
            .collect()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let parsed = self.left.shift_remove(name).map(serde_json::from_value);
        parsed.transpose().map_err(|error| self.invalid(name, error))
    }

    /// Takes a field as it is, where `require` would build it anew.
    pub fn require_value(&mut self, name: &str) -> Result<Value, ApiError> {
        self.left.shift_remove(name).ok_or_else(|| self.invalid(name, "this is required"))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        (self.take(name)?).ok_or_else(|| self.invalid(name, "this is required"))
    }

    pub fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                let (least, most) = range.into_inner();
                let message = format!("{value} is out of range; give {least} to {most}");
                Err(self.invalid(name, message))
            }
            value => Ok(value),
        }
    }

    /// Takes a field of which only the `neutral` value, which changes nothing, is supported.
    pub fn allow_only(&mut self, name: &str, neutral: Value) -> Result<(), ApiError> {
        let is_same_number =
            |value: &Value| value.is_number() && value.as_f64() == neutral.as_f64();
        match self.take::<Value>(name)? {
            Some(value) if value != neutral && !is_same_number(&value) => {
                let remedy = format!("leave it out, or give {neutral}");
                Err(ApiError::unsupported(&self.path(name), remedy))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any field that is left, except those that have no bearing on the result.
    pub fn finish(self, harmless: &[&str]) -> Result<(), ApiError> {
        match (self.left.keys()).find(|name| !harmless.contains(&name.as_str())) {
            Some(name) => Err(ApiError::unsupported(&self.path(name), "leave it out")),
            None => Ok(()),
        }
    }

    pub fn into_rest(self) -> Map<String, Value> {
        self.left
    }
}
