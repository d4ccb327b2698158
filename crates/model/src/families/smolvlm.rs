//! SmolVLM and Idefics3, around whichever text family their `text_config` names.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;
use serde_json::json;

use super::{Families, Family, llama};
use crate::backbone::Backbone;
use crate::multimodal::TextConfig;

pub const SMOLVLM: Family =
    Family { name: "SmolVLM", model_type: "smolvlm", fields: llama::FAMILY.fields, build };
pub const IDEFICS3: Family = Family { name: "Idefics3", model_type: "idefics3", ..SMOLVLM };

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    spec.carried.push(r"^model\.(vision_model|connector)\.".into());
    fields.require::<serde_json::Value>("text_config")?;
    // The text model's class is never built, and released configs name one that does not exist.
    let mut text = TextConfig::of(fields)?
        .with_defaults(json!({"model_type": "llama"}))
        .with_constants(json!({"architectures": null}));
    let family = Families::ALL.find(text.fields())?;
    if family.model_type == "llama" {
        // transformers leaves out of a nested config what equals its defaults.
        text = text.with_defaults(json!({
            "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
            "num_attention_heads": 32,
        }));
    }
    text.build(spec, "model.text_model.", family.build)
}
