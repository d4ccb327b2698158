//! Qwen3.5, a hybrid with MLPs: alone, or as the language model of one that reads images.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use super::hybrid::{self, Hybrid};
use super::qwen3_vl::TOWER;
use crate::backbone::Backbone;
use crate::layers::{Mlp, Projections};
use crate::multimodal::{NESTED, TextConfig, allow_nested_names};
use crate::rope::Mrope;

pub const FAMILY: Family =
    Family { name: "Qwen3_5", model_type: "qwen3_5", fields: hybrid::FIELDS, build };
pub const TEXT: Family = Family { model_type: "qwen3_5_text", ..FAMILY };

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    language_model(fields, spec, |fields, spec| {
        let hybrid = Hybrid::parse(fields, &[], spec)?;
        let intermediate = fields.size("intermediate_size", None)?;
        Ok(hybrid.build(spec, Projections::Separate, |spec, prefix, _| {
            Mlp::new(spec, prefix, intermediate, false)
        }))
    })
}

/// Calls `build` with the language model's config, which is all of `fields` if it was saved alone.
pub(super) fn language_model(
    fields: Fields,
    spec: &mut ModelSpec,
    build: impl FnOnce(Fields, &mut ModelSpec) -> Result<Rc<dyn Backbone>>,
) -> Result<Rc<dyn Backbone>> {
    spec.carried.push(TOWER.into());
    if fields.object.get("text_config").is_none_or(|text| text.is_null()) {
        allow_nested_names(spec);
        return build(fields, spec);
    }
    let mrope = Mrope { sections: [11, 11, 10], is_interleaved: true };
    TextConfig::of(fields)?.with_mrope(mrope, None)?.build(spec, NESTED, build)
}
