//! The language model inside a checkpoint that also reads images.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::{Fields, Object};
use ferl_protocol::{HeadSpec, ModelSpec, MropeSpec, VisualSpec};
use serde_json::{Value, json};

use crate::backbone::Backbone;
use crate::config::refuse_unknown_fields;
use crate::rope::{self, Mrope};

/// The prefix under which a text family declares its tensors.
const ALONE: &str = "model.";
/// What most multimodal classes have in its place.
pub(crate) const NESTED: &str = "model.language_model.";

/// The fields of a multimodal config that only the tower and the processor read.
const VISION_FIELDS: [&str; 9] = [
    "image_seq_len",
    "image_token_id",
    "scale_factor",
    "text_config",
    "video_token_id",
    "vision_config",
    "vision_end_token_id",
    "vision_start_token_id",
    "vision_token_id",
];

/// The config of a language model, which a multimodal family rewrites into that of the text family
/// which computes the same.
pub(crate) struct TextConfig<'a> {
    outer: Fields<'a>,
    text: Object,
    visual: VisualSpec,
}

impl<'a> TextConfig<'a> {
    /// The `text_config` of `outer`. Older configs are flat, with its fields among the others.
    pub fn of(outer: Fields<'a>) -> Result<Self> {
        let mut text = match outer.get::<Object>("text_config")? {
            Some(text) => refuse_unknown_fields(outer, &VISION_FIELDS).map(|()| text)?,
            None => outer.object.clone(),
        };
        text.retain(|name, _| !VISION_FIELDS.contains(&name.as_str()));
        rope::normalise(&mut text);
        // The head belongs to the outer model.
        text.insert("tie_word_embeddings".into(), outer.flag("tie_word_embeddings")?.into());
        for name in ["transformers_version", "auto_map"] {
            text.extend(outer.object.get(name).map(|value| (name.to_owned(), value.clone())));
        }
        Ok(Self { outer, text, visual: VisualSpec { levels: 1, mrope: None } })
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields { object: &self.text, ..self.outer }
    }

    /// Fills in the absent ones of these fields.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (name, value) in defaults.as_object().into_iter().flatten() {
            self.text.entry(name).or_insert_with(|| value.clone());
        }
        self
    }

    /// Sets the fields that the text family reads, and the multimodal class does not.
    pub fn with_constants(mut self, constants: Value) -> Self {
        self.text.extend(constants.as_object().cloned().unwrap_or_default());
        self
    }

    /// The class decides whether M-RoPE interleaves, but the config may have other sections.
    pub fn with_mrope(mut self, mrope: Mrope, tokens_per_second: Option<f32>) -> Result<Self> {
        let mut scaling = self.fields().get::<Object>("rope_scaling")?.unwrap_or_default();
        let kind = scaling.get("rope_type").or(scaling.get("type"));
        if kind.is_none_or(|kind| kind == "mrope") {
            scaling.insert("rope_type".into(), "default".into());
        }
        scaling.entry("mrope_section").or_insert(json!(mrope.sections));
        scaling.insert("mrope_interleaved".into(), mrope.is_interleaved.into());
        self.text.insert("rope_scaling".into(), scaling.into());
        self.visual.mrope = Some(MropeSpec { tokens_per_second });
        Ok(self)
    }

    /// The tower adds to the outputs of the first `layers` layers.
    pub fn with_deepstack(mut self, layers: usize) -> Self {
        self.visual.levels += layers;
        self
    }

    /// Calls a text family's `build`, and moves its tensors to `prefix`, where transformers' class
    /// has them. A checkpoint may have them in either place.
    pub fn build(
        self,
        spec: &mut ModelSpec,
        prefix: &str,
        build: impl FnOnce(Fields, &mut ModelSpec) -> Result<Rc<dyn Backbone>>,
    ) -> Result<Rc<dyn Backbone>> {
        spec.visual = Some(self.visual.clone());
        let backbone = build(self.fields(), spec)?;
        spec.rename_prefix(ALONE, prefix);
        spec.prefixes = vec![(prefix.into(), ALONE.into())];
        spec.head = HeadSpec::default();
        Ok(backbone)
    }
}

/// A field of `vision_config`.
pub(crate) fn vision_field<T: serde::de::DeserializeOwned>(
    outer: Fields,
    name: &str,
) -> Result<Option<T>> {
    let object = &outer.get::<Object>("vision_config")?.unwrap_or_default();
    Fields { object, ..outer }.get(name)
}

/// Lets a language model that was saved alone have its tensors where the multimodal class does.
pub(crate) fn allow_nested_names(spec: &mut ModelSpec) {
    spec.prefixes.push((ALONE.into(), NESTED.into()));
}
