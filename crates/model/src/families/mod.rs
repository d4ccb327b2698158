//! One short file for each family, which reads its own config fields and chooses its layers.

mod granite_moe;
mod hybrid;
mod llama;
mod mistral;
mod qwen2;
mod qwen2_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod smolvlm;
#[cfg(test)]
mod tests;
mod windows;

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::{BackboneKind, ModelFolder, ModelSpec};

use crate::backbone::Backbone;
use crate::config::is_beyond_transformers;
use crate::transformers;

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
        TASKS.iter().any(|task| class.eq_ignore_ascii_case(&format!("{}{task}", self.name)))
    }
}

/// The backbones among which a config chooses.
#[derive(Clone, Copy)]
pub struct Families {
    native: &'static [Family],
    /// `None` is a native family if one accepts the config, and otherwise transformers.
    forced: Option<BackboneKind>,
}

/// What follows a family's name in the classes that ferl reads.
const TASKS: [&str; 5] = [
    "ForCausalLM",
    "ForConditionalGeneration",
    "ForSequenceClassification",
    "ForTokenClassification",
    "TextForSequenceClassification",
];

impl Families {
    pub const ALL: Self = Self::with_native(&[
        granite_moe::FAMILY,
        llama::FAMILY,
        mistral::FAMILY,
        qwen2::FAMILY,
        qwen2_vl::QWEN2_VL,
        qwen2_vl::QWEN2_5_VL,
        qwen3::FAMILY,
        qwen3_5::FAMILY,
        qwen3_5::TEXT,
        qwen3_5_moe::FAMILY,
        qwen3_5_moe::TEXT,
        qwen3_moe::FAMILY,
        qwen3_next::FAMILY,
        qwen3_vl::DENSE,
        qwen3_vl::MOE,
        smolvlm::IDEFICS3,
        smolvlm::SMOLVLM,
    ]);
    pub const NATIVE: Self = Self::only(BackboneKind::Native);

    pub const fn with_native(native: &'static [Family]) -> Self {
        Self { native, forced: None }
    }

    pub const fn only(kind: BackboneKind) -> Self {
        Self { forced: Some(kind), ..Self::ALL }
    }

    /// The backbone of a folder that [`Self::open`] returned, in this process or another.
    pub fn backbone(self, folder: &ModelFolder) -> Result<Rc<dyn Backbone>> {
        let config = Fields { path: &folder.path.join("config.json"), object: &folder.config };
        Ok(Self { forced: Some(folder.spec.backbone), ..self }.build(config)?.1)
    }

    /// Why the automatic choice passed over the folder's native family, if it did.
    pub fn native_refusal(self, folder: &ModelFolder) -> Option<String> {
        let config = Fields { path: &folder.path, object: &folder.config };
        self.find(config).ok().filter(|_| self.forced.is_none())?;
        self.build_native(config).err().map(|error| error.problems()[0].cause.clone())
    }

    pub(crate) fn build(self, config: Fields) -> Result<(ModelSpec, Rc<dyn Backbone>)> {
        let (mut spec, backbone) = match self.forced {
            Some(BackboneKind::Native) => self.build_native(config),
            None if self.find(config).is_ok() => self.build_native(config).or_else(|refusal| {
                if is_beyond_transformers(config)? {
                    return Err(refusal);
                }
                transformers::build(config).map_err(|_| refusal)
            }),
            _ => transformers::build(config),
        }?;
        spec.backbone_checksum = crc32fast::hash(format!("{backbone:?}").as_bytes());
        Ok((spec, backbone))
    }

    fn build_native(self, config: Fields) -> Result<(ModelSpec, Rc<dyn Backbone>)> {
        let family = self.find(config)?;
        let mut spec = ModelSpec { family: family.name.into(), ..ModelSpec::default() };
        let backbone = (family.build)(config, &mut spec)?;
        Ok((spec, backbone))
    }

    pub(crate) fn find(self, config: Fields) -> Result<&'static Family> {
        let model_type: String = config.require("model_type")?;
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let family = self.native.iter().find(|family| family.model_type == model_type);
        family.filter(|family| classes.iter().all(|class| family.has_class(class))).ok_or_else(
            || {
                let class = classes.first().map_or(String::new(), |class| format!(" ({class})"));
                let cause =
                    format!("the architecture `{model_type}`{class} has no native backbone");
                config.error(
                    cause,
                    "leave the choice of backbone at `auto`, to run it through transformers",
                )
            },
        )
    }
}
