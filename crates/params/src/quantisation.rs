//! The quantised formats that ferl converts on loading, and the refusal of all others.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::Path;

use ferl_base::Result;
use serde_json::Value;

use crate::json::{Fields, Object};

const FIELD: &str = "quantization_config";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quantisation {
    /// E4M3 values, with a scale for each block of [rows, columns], or for each whole matrix.
    Fp8 { block: Option<[NonZeroUsize; 2]> },
    /// E2M1 values, with a power of two for each 32 inputs.
    Mxfp4,
}

impl Quantisation {
    /// Takes `quantization_config` out of a model's `config.json`, which then describes the
    /// converted weights.
    pub fn take(path: &Path, config: &mut Object) -> Result<Option<Self>> {
        let nested = match config.get_mut("text_config") {
            Some(Value::Object(text)) => Self::take(path, text)?,
            _ => None,
        };
        let settings = Fields { path, object: config }.get::<Object>(FIELD)?;
        config.shift_remove(FIELD);
        let Some(object) = settings.filter(|settings| !settings.is_empty()) else {
            return Ok(nested);
        };
        Self::parse(Fields { path, object: &object }).map(Some)
    }

    fn parse(settings: Fields) -> Result<Self> {
        let cause = match settings.get::<String>("quant_method")?.as_deref() {
            Some("mxfp4") => return Ok(Self::Mxfp4),
            Some("fp8") if settings.object.contains_key("weight_block_size") => {
                return Ok(Self::Fp8 { block: settings.get("weight_block_size")? });
            }
            // transformers' default.
            Some("fp8") => return Ok(Self::Fp8 { block: NonZeroUsize::new(128).map(|n| [n; 2]) }),
            Some(method) => format!("`{FIELD}` has the method `{method}`"),
            None => format!("`{FIELD}` has no `quant_method`"),
        };
        Err(settings.error(
            format!("{cause}, and ferl converts only `fp8` and `mxfp4`"),
            "use the model's unquantised weights, or dequantise it in transformers and save it again",
        ))
    }
}

impl fmt::Display for Quantisation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Mxfp4 { "MXFP4" } else { "FP8" })
    }
}
