//! Qwen3.5, a hybrid with MLPs: alone, or as the language model of one that reads images.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use super::hybrid::{self, Hybrid};
use crate::backbone::Backbone;
use crate::layers::{Mlp, Projections};
use crate::multimodal::language_model;

pub const FAMILY: Family =
    Family { name: "Qwen3_5", model_type: "qwen3_5", fields: hybrid::FIELDS, build };
pub const TEXT: Family = Family { model_type: "qwen3_5_text", ..FAMILY };

/// The stored tensors of the vision tower.
pub(super) const VISION: &str = r"^model\.visual\.";

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    spec.carried.push(VISION.into());
    language_model(fields, spec, |fields, spec| {
        let hybrid = Hybrid::parse(fields, &[], spec)?;
        let intermediate = fields.size("intermediate_size", None)?;
        Ok(hybrid.build(spec, Projections::Separate, |spec, prefix, _| {
            Mlp::new(spec, prefix, intermediate, false)
        }))
    })
}
