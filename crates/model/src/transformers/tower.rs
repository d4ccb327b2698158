//! The [`Tower`] of every model: transformers' own modules, on ferl's parameters and linear layers.

use std::cell::OnceCell;
use std::fmt;
use std::path::Path;
use std::rc::Rc;
use std::sync::OnceLock;

use ferl_base::{Error, Result};
use ferl_media::Item;
use ferl_params::{Params, lacks_tower};
use ferl_protocol::{BackboneKind, ModelFolder, ModelSpec, TowerSpec};
use serde::Deserialize;
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use super::module::{TorchTape, or_panic};
use super::operators::{Operators, Store};
use crate::backbone::Tape;
use crate::routers::Routers;
use crate::tower::Tower;

/// transformers' vision towers. `config` is the text of a `config.json`.
pub trait Towers: Sync {
    /// The `spec` and the `prefixes` of the tower in `folder` as JSON, or the reason why it is
    /// refused. It reads no weights.
    fn describe(&self, folder: &Path, config: &str) -> Result<String>;

    /// The start-up check on images, for a language model that runs through transformers.
    fn check(&self, folder: &Path, config: &str) -> Result<()>;

    /// The tower whose parameters begin at `first_bucket` in the store.
    fn module(
        &self,
        config: &str,
        options: (Kind, Device),
        first_bucket: usize,
    ) -> Result<Box<dyn TorchTower>>;
}

/// A tower's `nn.Module`s, without weights. The methods are those of [`Tower`].
pub trait TorchTower {
    fn forward(&self, operators: &mut Operators, items: &[&Item]) -> Result<Tensor>;

    fn forward_with_tape(
        &self,
        operators: &mut Operators,
        items: &[&Item],
        recompute: bool,
    ) -> Result<(Tensor, TorchTape)>;
}

static LIBRARY: OnceLock<&'static dyn Towers> = OnceLock::new();

/// Makes vision towers available in this process. It imports nothing yet.
pub fn provide_towers(library: &'static dyn Towers) {
    LIBRARY.get_or_init(|| library);
}

fn library(folder: &ModelFolder) -> Result<&'static dyn Towers> {
    LIBRARY.get().copied().ok_or_else(|| {
        let cause = "this program cannot run transformers' vision towers";
        Error::new(folder.path.display(), cause, "use ferl's Python package")
    })
}

#[derive(Deserialize)]
struct Description {
    spec: TowerSpec,
    prefixes: Vec<(String, String)>,
}

/// Declares the model's vision tower in its spec, or says why the model can read no images.
pub fn add_tower(folder: &mut ModelFolder) -> Result<()> {
    check_takes_images(folder)?;
    let config = Value::from(folder.config.clone()).to_string();
    let Description { spec, prefixes } =
        serde_json::from_str(&library(folder)?.describe(&folder.path, &config)?)
            .map_err(|error| Error::internal("the description of a vision tower", error))?;
    let mut whole = ModelSpec { tower: Some(spec), ..folder.spec.clone() };
    whole.prefixes.extend(prefixes);
    if lacks_tower(&folder.path, &whole) {
        let cause = "the model's weights were saved without its vision tower";
        return Err(Error::new(folder.path.display(), cause, "use a copy that has the tower"));
    }
    folder.spec = whole;
    Ok(())
}

/// The start-up check on images, for a model that runs through transformers. It reads no weights.
pub fn check_images(folder: &ModelFolder) -> Result<()> {
    if folder.spec.backbone == BackboneKind::Native {
        return Ok(());
    }
    check_takes_images(folder)?;
    library(folder)?.check(&folder.path, &Value::from(folder.config.clone()).to_string())
}

fn check_takes_images(folder: &ModelFolder) -> Result<()> {
    let refuse = |cause: &str, remedy: &str| Err(Error::new(folder.path.display(), cause, remedy));
    let other_model = "choose a model that docs/vision.md lists";
    let has_file = |name| folder.path.join(name).exists();
    if !folder.has_vision_config() {
        refuse("the model has no vision tower", other_model)
    } else if folder.spec.visual.is_none() {
        let cause = folder.spec.visual_refusal.as_deref().unwrap_or("it takes only text");
        let family = folder.config["model_type"].as_str().unwrap_or_default();
        refuse(&format!("ferl cannot give images to `{family}`: {cause}"), other_model)
    } else if !["preprocessor_config.json", "processor_config.json"].into_iter().any(has_file) {
        let remedy = "copy the processor's files from the model that it was made from";
        refuse("the folder has no preprocessor_config.json", remedy)
    } else {
        Ok(())
    }
}

/// The tower that [`add_tower`] has declared in this process or another, if it did.
pub fn tower_of(folder: &ModelFolder) -> Result<Option<Rc<dyn Tower>>> {
    if folder.spec.tower.is_none() {
        return Ok(None);
    }
    Ok(Some(Rc::new(TransformersTower { library: library(folder)?, module: OnceCell::new() })))
}

struct TransformersTower {
    library: &'static dyn Towers,
    /// Built by the first pass, which a run on text never makes.
    module: OnceCell<Box<dyn TorchTower>>,
}

impl fmt::Debug for TransformersTower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("transformers' vision tower")
    }
}

impl TransformersTower {
    fn module(&self, params: &Params) -> &dyn TorchTower {
        &**self.module.get_or_init(|| {
            let config = Value::from(params.folder.config.clone()).to_string();
            let first_bucket = params.spec().tower_buckets().start;
            or_panic(self.library.module(&config, params.options(), first_bucket))
        })
    }
}

impl Tower for TransformersTower {
    fn forward(&self, params: &Params, items: &[&Item]) -> Tensor {
        let module = self.module(params);
        let features = run(Store::Forward(params), |operators| module.forward(operators, items));
        checked(features, params, items)
    }

    fn forward_with_tape(
        self: Rc<Self>,
        params: &Params,
        items: &[&Item],
        recompute: bool,
    ) -> (Tensor, Tape<'static>) {
        let module = self.module(params);
        let (features, tape) = run(Store::Forward(params), |operators| {
            module.forward_with_tape(operators, items, recompute)
        });
        let tape = move |params: &mut Params, d_features: &Tensor| {
            params.reach_tower();
            let d_features = d_features.to_kind(params.options().0);
            run(Store::Backward(params), |operators| tape(operators, &d_features));
        };
        (checked(features, params, items), Box::new(tape))
    }
}

fn run<T>(store: Store, call: impl FnOnce(&mut Operators) -> Result<T>) -> T {
    or_panic(call(&mut Operators::without_mixer(store, &Routers::default())))
}

/// The processor counted the tokens, and only the tower's own result shows that the two agree.
fn checked(features: Tensor, params: &Params, items: &[&Item]) -> Tensor {
    let spec = params.spec();
    let width = spec.hidden * spec.visual.as_ref().map_or(1, |visual| visual.levels);
    let tokens: usize = items.iter().map(|item| item.ids.len()).sum();
    assert!(
        features.size() == [tokens as i64, width as i64],
        "the vision tower gave {:?} values for {tokens} tokens of width {width}: the processor's \
         settings do not fit the model's config",
        features.size(),
    );
    features
}
