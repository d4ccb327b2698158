//! Qwen3.5 with experts, one of them shared, in every layer.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use super::hybrid::{self, Hybrid};
use super::qwen3_5::language_model;
use crate::backbone::Backbone;
use crate::layers::{Moe, Projections};

pub const FAMILY: Family =
    Family { name: "Qwen3_5Moe", model_type: "qwen3_5_moe", fields: hybrid::FIELDS, build };
pub const TEXT: Family = Family { model_type: "qwen3_5_moe_text", ..FAMILY };

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    language_model(fields, spec, |fields, spec| {
        let hybrid = Hybrid::parse(fields, hybrid::EXPERT_FIELDS, spec)?;
        let experts = hybrid::experts(fields)?;
        Ok(hybrid
            .build(spec, Projections::Separate, |spec, prefix, _| Moe::new(spec, prefix, experts)))
    })
}
