//! The language model inside a checkpoint that also reads images.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::{Fields, Object};
use ferl_protocol::ModelSpec;

use crate::backbone::Backbone;
use crate::rope;

const ALONE: &str = "model.";
const NESTED: &str = "model.language_model.";

/// Calls `build`, which declares its tensors under `model.`, with the `text_config` of `fields` if
/// there is one. transformers then has those tensors under `model.language_model.`. Either kind of
/// checkpoint may store them under either prefix.
pub fn language_model(
    fields: Fields,
    spec: &mut ModelSpec,
    build: impl FnOnce(Fields, &mut ModelSpec) -> Result<Rc<dyn Backbone>>,
) -> Result<Rc<dyn Backbone>> {
    let Some(mut text) = fields.get::<Object>("text_config")? else {
        spec.prefixes.push((ALONE.into(), NESTED.into()));
        return build(fields, spec);
    };
    rope::normalise(&mut text);
    // The head belongs to the outer model.
    text.insert("tie_word_embeddings".into(), fields.flag("tie_word_embeddings")?.into());
    for name in ["transformers_version", "auto_map"] {
        text.extend(fields.object.get(name).map(|value| (name.to_owned(), value.clone())));
    }
    let backbone = build(Fields { object: &text, ..fields }, spec)?;
    spec.rename_prefix(ALONE, NESTED);
    spec.prefixes.push((NESTED.into(), ALONE.into()));
    Ok(backbone)
}
