//! The backbone for every other decoder: transformers' own module, on ferl's parameters and mixers.
//!
//! The module runs in Python, behind [`Transformers`] and [`TorchModule`]. It holds no weights, and
//! calls back into [`Operators`] for its parameters, its linear layers and its attention.

mod backbone;
mod module;
mod operators;
mod tower;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::OnceLock;

use ferl_base::{Error, Result};
use ferl_params::json::Fields;
use ferl_protocol::{BackboneKind, ModelFolder, ModelSpec};
use serde::Deserialize;

use self::backbone::TransformersBackbone;
pub use self::module::{TorchModule, TorchTape, Transformers};
pub use self::operators::Operators;
pub use self::tower::{TorchTower, Towers, add_tower, check_images, provide_towers, tower_of};
use crate::backbone::Backbone;

static LIBRARY: OnceLock<&'static dyn Transformers> = OnceLock::new();

/// Makes the transformers backbone available in this process. It imports nothing yet.
pub fn provide_transformers(library: &'static dyn Transformers) {
    LIBRARY.get_or_init(|| library);
}

/// The start-up check, for a model that runs through transformers. It reads no weights.
pub fn check_backbone(folder: &ModelFolder) -> Result<()> {
    if folder.spec.backbone == BackboneKind::Native {
        return Ok(());
    }
    let config = Fields { path: &folder.path.join("config.json"), object: &folder.config };
    library(config)?.check(config.path, &text(config))
}

fn library(config: Fields) -> Result<&'static dyn Transformers> {
    LIBRARY.get().copied().ok_or_else(|| {
        config.error("this program cannot run transformers".into(), "use ferl's Python package")
    })
}

fn text(config: Fields) -> String {
    serde_json::Value::from(config.object.clone()).to_string()
}

#[derive(Deserialize)]
struct Description {
    spec: ModelSpec,
    /// The config's fields that enter the arithmetic, as text.
    constants: String,
}

pub(crate) fn build(config: Fields) -> Result<(ModelSpec, Rc<dyn Backbone>)> {
    let (library, text) = (library(config)?, text(config));
    let Description { spec, constants } =
        serde_json::from_str(&library.describe(config.path, &text)?)
            .map_err(|error| Error::internal("the description of a model", error))?;
    let backbone =
        TransformersBackbone { library, config: text, constants, module: OnceCell::new() };
    Ok((ModelSpec { backbone: BackboneKind::Transformers, ..spec }, Rc::new(backbone)))
}
