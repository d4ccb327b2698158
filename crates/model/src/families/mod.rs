//! One short file for each family, which reads its own config fields and chooses its layers.

mod granite_moe;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod windows;

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::{ModelFolder, ModelSpec};

use crate::backbone::Backbone;

pub struct Family {
    /// The name with which transformers' classes begin.
    pub name: &'static str,
    pub model_type: &'static str,
    /// The fields of `config.json` that it reads or refuses itself. An override may add them.
    pub fields: &'static [&'static str],
    /// Builds the backbone that `config.json` describes, and declares its sizes in the spec.
    pub build: fn(Fields, &mut ModelSpec) -> Result<Rc<dyn Backbone>>,
}

impl Family {
    fn has_class(&self, class: &str) -> bool {
        TASKS.iter().any(|task| class.eq_ignore_ascii_case(&format!("{}For{task}", self.name)))
    }
}

/// The families among which a config's `model_type` chooses.
#[derive(Clone, Copy)]
pub struct Families(pub &'static [Family]);

const TASKS: [&str; 3] = ["CausalLM", "SequenceClassification", "TokenClassification"];

impl Families {
    pub const NATIVE: Self = Self(&[
        granite_moe::FAMILY,
        llama::FAMILY,
        mistral::FAMILY,
        qwen2::FAMILY,
        qwen3::FAMILY,
        qwen3_moe::FAMILY,
    ]);

    /// The backbone of a folder that [`Self::open`] returned, in this process or another.
    pub fn backbone(self, folder: &ModelFolder) -> Result<Rc<dyn Backbone>> {
        Ok(self.build(Fields { path: &folder.path.join("config.json"), object: &folder.config })?.1)
    }

    pub(crate) fn build(self, config: Fields) -> Result<(ModelSpec, Rc<dyn Backbone>)> {
        let family = self.find(config)?;
        let mut spec = ModelSpec { family: family.name.into(), ..ModelSpec::default() };
        let backbone = (family.build)(config, &mut spec)?;
        spec.backbone_checksum = crc32fast::hash(format!("{backbone:?}").as_bytes());
        Ok((spec, backbone))
    }

    pub(crate) fn find(self, config: Fields) -> Result<&'static Family> {
        let model_type: String = config.require("model_type")?;
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let family = self.0.iter().find(|family| family.model_type == model_type);
        family.filter(|family| classes.iter().all(|class| family.has_class(class))).ok_or_else(
            || {
                let class = classes.first().map_or(String::new(), |class| format!(" ({class})"));
                let cause = format!("the architecture `{model_type}`{class} is not supported");
                let names = Vec::from_iter(self.0.iter().map(|family| family.name)).join(", ");
                config.error(cause, &format!("choose a model of one of these families: {names}"))
            },
        )
    }
}
