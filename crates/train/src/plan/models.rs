//! The models that a run's worker will hold.

mod describe;
mod media;
mod resume;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferl_base::{Error, Problems, Purpose, Result, Stream};
use ferl_cluster::{RequiredFile, WorkerKind};
use ferl_config::{Command, ModelSettings, Resolved};
use ferl_data::Tokenizer;
use ferl_media::MediaStore;
use ferl_model::check_backbone;
use ferl_params::{Params, ProcessGroups, lacks_tower};
use ferl_protocol::{
    Load, MediaSender, ModelSpec, Offload, Output, Parking, PassLimits, PositionLimit, Rank, Role,
    Worker, WorkerSpec,
};
use ferl_worker::{LocalWorker, weights_folder};
use serde_json::{Map, Value, json};

use self::describe::notes;
use super::locate::{Located, Reading, TrainedOn, folder_of};
use super::lora::{choose_lora, note_unadapted};
use super::routers::check_routers;
use super::tower::choose_tower;
use crate::origins::Origin;
use crate::{Download, Host, Reporter};

/// What the user said about the size of a model's passes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PassHints {
    pub sequences: Option<usize>,
    pub tokens: Option<usize>,
    pub by_tokens: Option<bool>,
    pub recompute: Option<bool>,
}

/// verl's `param_offload` and `optimizer_offload`. Each is `None` where it is off only by default.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct OffloadHints {
    pub params: Option<bool>,
    pub optimiser: Option<bool>,
}

impl OffloadHints {
    /// From the values of the two keys in the settings' `section`.
    pub fn new(
        resolved: &Resolved<impl Command>,
        section: &str,
        params: bool,
        optimiser: bool,
    ) -> Self {
        let hint =
            |key, is_on| (is_on || resolved.is_given(&format!("{section}.{key}"))).then_some(is_on);
        Self {
            params: hint("param_offload", params),
            optimiser: hint("optimizer_offload", optimiser),
        }
    }

    /// The least that a plan parks, if the host has room. FSDP's parameters are the f32 masters.
    pub(super) fn asked(self) -> Offload {
        let params = if self.params == Some(true) { Parking::WhenIdle } else { Parking::Never };
        let moments = if self.optimiser == Some(true) { Parking::Streamed } else { Parking::Never };
        Offload { weights: params, masters: params, moments }
    }
}

pub(crate) struct Planned {
    /// Its limits and its offloading are set by [`super::fit`].
    pub load: Load,
    pub hints: PassHints,
    pub offload: OffloadHints,
    pub tokenizer_folder: PathBuf,
    /// The section of its settings, as in `critic.model`.
    pub(super) key: &'static str,
    is_on_hub: bool,
    trained_on: Option<TrainedOn>,
    /// Why it has no vision tower, if it has none.
    no_tower: Option<Error>,
    /// Its spec without a vision tower.
    text_spec: ModelSpec,
    /// What the summary says of its files.
    notes: Vec<String>,
}

impl Planned {
    /// Both sides hold the actor. The reward model scores episodes as they end, so it is the samplers'.
    pub(super) fn is_held_by(&self, kind: WorkerKind) -> bool {
        match kind {
            WorkerKind::Both => true,
            WorkerKind::Learner => self.load.role != Role::RewardModel,
            WorkerKind::Sampler => matches!(self.load.role, Role::Actor | Role::RewardModel),
        }
    }
}

/// In the order of loading. The actor is first.
#[derive(Default)]
pub(crate) struct Models {
    pub(super) planned: Vec<Planned>,
    /// Seeds new adapters.
    pub seed: u64,
    /// The store of the actor's tokenizer, whose items the worker is sent.
    media: Option<Arc<MediaStore>>,
}

impl Models {
    pub fn add(
        &mut self,
        role: Role,
        key: &'static str,
        settings: &ModelSettings,
        output: Output,
        trained: bool,
        host: &dyn Host,
    ) -> Result<&mut Planned> {
        let path_key = path_key(role, key);
        let path = &settings.path;
        let reading = Reading::new(settings.backbone, &settings.override_config);
        let mut located = match &settings.lora_adapter_path {
            Some(adapter) => Located::with_adapter(path, &path_key, reading, adapter, host)?,
            None => Located::find(path, &path_key, reading, None, host)?,
        };
        if output == Output::Reward && !located.folder.is_scorer() {
            return Err(Error::new(
                path_key,
                format!("{} is not a sequence classifier with one label", settings.path),
                "name a reward model whose class ends in ForSequenceClassification and has num_labels=1",
            ));
        }
        if let Some(name) = &settings.tokenizer_path {
            located.tokenizer_folder = folder_of(name, &format!("{key}.tokenizer_path"), host)?;
        }
        check_backbone(&located.folder)?;
        let mut notes = notes(&located, reading, trained);
        let text_spec = located.folder.spec.clone();
        let actor = self.planned.first().map(|actor| &actor.load);
        let no_tower = choose_tower(role, key, settings, &mut located.folder, actor).err();
        if let (Some(no_tower), Some(adapter)) = (&no_tower, &located.adapter) {
            adapter.check_without_tower(&located.folder, no_tower)?;
        }
        if let Some(no_tower) = no_tower.as_ref().filter(|_| role == Role::Critic) {
            self.leave_out_towers(no_tower)?;
        }
        let lora = choose_lora(key, settings, &located)?;
        notes.extend(check_routers(key, settings, lora.as_ref(), &located.folder.spec)?);
        notes.extend(lora.as_ref().and_then(|_| note_unadapted(&located.folder.spec)));
        let planned = Planned {
            is_on_hub: located.is_on_hub(),
            notes,
            no_tower,
            text_spec,
            trained_on: located.trained_on,
            tokenizer_folder: located.tokenizer_folder,
            hints: PassHints {
                recompute: settings.enable_gradient_checkpointing,
                ..PassHints::default()
            },
            offload: OffloadHints::default(),
            key,
            load: Load {
                role,
                folder: located.folder,
                base_model: located.base_model,
                output,
                padding_ids: Vec::new(),
                lora,
                adapter: located.adapter.map(|adapter| adapter.path),
                random: Stream::new(self.seed, Purpose::Initialisation).child(role as u64),
                file_bytes: ferl_protocol::FILE_BYTES,
                trained,
                freeze_routers: settings.freeze_moe_router,
                freeze_tower: settings.freeze_vision_tower,
                shares_with: None,
                resume: None,
                offload: Offload::NONE,
                limits: PassLimits::NONE,
            },
        };
        self.planned.push(planned);
        Ok(self.planned.last_mut().expect("just pushed"))
    }

    /// The actor as it starts. Under LoRA it shares the base model's tensors, and has a copy of the
    /// adapter, unless that is a new one, which changes nothing, and it never `follows_actor`.
    pub fn add_reference(&mut self, follows_actor: bool, offload: OffloadHints) {
        let actor = &self.planned[0];
        let keeps_adapter = follows_actor || actor.load.adapter.is_some();
        let load = Load {
            role: Role::Reference,
            trained: false,
            shares_with: actor.load.lora.is_some().then_some(Role::Actor),
            lora: actor.load.lora.clone().filter(|_| keeps_adapter),
            ..actor.load.clone()
        };
        self.planned.push(Planned {
            load,
            hints: PassHints::default(),
            offload,
            tokenizer_folder: actor.tokenizer_folder.clone(),
            trained_on: None,
            notes: Vec::new(),
            no_tower: actor.no_tower.clone(),
            text_spec: actor.text_spec.clone(),
            ..*actor
        });
    }

    pub fn actor(&self) -> &Load {
        &self.planned[0].load
    }

    pub(super) fn held_by(&self, kind: WorkerKind) -> impl Iterator<Item = &Planned> {
        self.planned.iter().filter(move |planned| planned.is_held_by(kind))
    }

    pub fn has(&self, role: Role) -> bool {
        self.planned.iter().any(|planned| planned.load.role == role)
    }

    /// Refuses sequences of `longest` tokens if a model would compute them wrongly.
    pub(super) fn check_length(&self, longest: usize) -> Result<()> {
        for Planned { load, key, .. } in &self.planned {
            let limit = load.folder.spec.position_limit.as_ref();
            if let Some(PositionLimit { positions, cause }) =
                limit.filter(|it| it.positions < longest)
            {
                return Err(Error::new(
                    path_key(load.role, key),
                    format!(
                        "sequences may reach {longest} tokens, and the model's limit is {positions}: {cause}"
                    ),
                    format!("keep a prompt and its response within {positions} tokens"),
                ));
            }
        }
        Ok(())
    }

    pub fn origins(&self) -> Vec<Origin> {
        let own = |planned: &&Planned| [Role::Actor, Role::Critic].contains(&planned.load.role);
        let is_fixed_reference =
            |Planned { load, .. }: &Planned| load.role == Role::Reference && load.resume.is_none();
        let origin = |Planned { load, key, tokenizer_folder, .. }: &Planned| Origin {
            role: load.role,
            key,
            model: load.folder.clone(),
            adapter: load.adapter.clone(),
            is_reference: load.role == Role::Actor && self.planned.iter().any(is_fixed_reference),
            tokenizer_folder: tokenizer_folder.clone(),
            has_adapter: load.lora.is_some(),
        };
        self.planned.iter().filter(own).map(origin).collect()
    }

    /// A run moves and prunes the checkpoints in its folder, so it cannot also start from one.
    pub fn check_outside(&self, run_folder: &Path) -> Result<()> {
        let Ok(run_folder) = run_folder.canonicalize() else {
            return Ok(());
        };
        for Planned { load, key, .. } in &self.planned {
            for path in [&load.folder.path]
                .into_iter()
                .chain(&load.adapter)
                .flat_map(|path| path.canonicalize())
            {
                if path
                    .strip_prefix(&run_folder)
                    .is_ok_and(|inner| inner.to_string_lossy().starts_with("global_step_"))
                {
                    return Err(Error::new(
                        format!("{key}.path"),
                        format!("{} is a checkpoint in this run's own folder", path.display()),
                        "to go on with that run, keep its original model.path; to start a new one, choose another trainer.default_local_dir",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Loads `role`'s tokenizer, and checks that every model that reads its ids has room for them.
    /// The actor learns from it which of its ids are padding.
    pub fn tokenizer(
        &mut self,
        role: Role,
        template: Option<&str>,
        kwargs: &Map<String, Value>,
    ) -> Result<Tokenizer> {
        let is_reader = |planned: &&Planned| {
            (planned.load.role == Role::RewardModel) == (role == Role::RewardModel)
        };
        let owner = self.planned.iter().find(is_reader).expect("a planned model");
        let mut tokenizer = Tokenizer::load(&owner.tokenizer_folder, template, kwargs)?;
        let needed = needed_embeddings(&tokenizer);
        for Planned { load, key, .. } in self.planned.iter().filter(is_reader) {
            let vocabulary = load.folder.spec.vocabulary;
            let is_critic = load.role == Role::Critic;
            let ids = needed.max(if is_critic { owner.load.folder.spec.vocabulary } else { 0 });
            if ids > vocabulary {
                return Err(Error::new(
                    path_key(load.role, key),
                    format!(
                        "the model has {vocabulary} embeddings, and would be given ids up to {ids}"
                    ),
                    "use a model and a tokenizer that belong together; a critic needs the actor's vocabulary",
                ));
            }
        }
        tokenizer.limit_to(owner.load.folder.spec.vocabulary);
        if role == Role::Actor {
            let Load { folder, padding_ids, .. } = &mut self.planned[0].load;
            // A vocabulary may have gaps, so these need not be the last ids.
            let is_padding =
                |id: &u32| tokenizer.piece(*id).is_none() && !folder.eos_ids.contains(id);
            *padding_ids = (0..folder.spec.vocabulary as u32).filter(is_padding).collect();
        }
        Ok(tokenizer)
    }

    /// Every id that ends a response: those of the actor's configs, and its tokenizer's.
    pub fn eos_ids(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        self.actor().folder.eos_ids.iter().copied().chain(tokenizer.eos_ids()).collect()
    }

    pub fn actor_tokenizer_folder(&self) -> Option<&Path> {
        self.planned.first().map(|actor| actor.tokenizer_folder.as_path())
    }

    /// The size of a role in a checkpoint: f32 weights, two moments if it is trained, and the
    /// untrained tensors, if their files are here yet.
    pub fn saved_bytes(&self, role: Role) -> u64 {
        let loads =
            self.planned.iter().map(|planned| &planned.load).filter(|load| load.role == role);
        let bytes = |load: &Load| {
            let (_, saved) = load.parameter_counts(Rank::ALONE);
            let carried = Self::params(load).carried_bytes().unwrap_or(0);
            carried + saved * if load.trained { 12 } else { 4 }
        };
        loads.map(bytes).sum()
    }

    /// They hold no memory.
    fn params(load: &Load) -> Params {
        let process_groups = ProcessGroups::unconnected(Rank::ALONE);
        let mut params = Params::new(&load.folder, load.output, load.lora.as_ref(), process_groups);
        (params.freezes_routers, params.freezes_tower) = (load.freeze_routers, load.freeze_tower);
        params
    }

    fn check_files(load: &Load) -> Result<()> {
        Self::params(load).check_files(load.adapter.as_deref())
    }

    /// For a dry run, which downloads no weights and can plan from a config alone.
    pub fn warn_of_bad_files(&self, reporter: &dyn Reporter) {
        let mut problems = Problems::default();
        for planned in self.planned.iter().filter(|planned| !planned.is_on_hub) {
            problems.check(Self::check_files(&planned.load));
        }
        if let Err(error) = problems.finish() {
            reporter.warn(&format!("a real run would stop at the weights: {error}"));
        }
    }

    /// The files that workers will read, as far as they are here yet.
    pub fn files(&self) -> Vec<RequiredFile> {
        let mut needed = Vec::new();
        for Planned { load, key, .. } in &self.planned {
            let saved = load.resume.as_ref().map(|role| weights_folder(role, load.lora.is_some()));
            for (key, folder) in [
                (path_key(load.role, key), Some(&load.folder.path)),
                (format!("{key}.lora_adapter_path"), load.adapter.as_ref()),
                ("the checkpoint".into(), saved.as_ref()),
            ] {
                let entries = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
                let files = entries.map(|entry| entry.path()).filter(|file| {
                    file.extension().is_some_and(|kind| kind == "json" || kind == "safetensors")
                });
                needed.extend(files.map(|file| RequiredFile { key: key.clone(), file }));
            }
        }
        needed
    }

    /// Into a worker in this process.
    pub fn load(self, spec: &WorkerSpec, host: &dyn Host) -> Result<Box<dyn Worker>> {
        self.fetch(host)?;
        self.load_into(Box::new(LocalWorker::new(spec)))
    }

    /// Downloads what is missing, and checks every file's header and each adapter's base.
    pub fn fetch(&self, host: &dyn Host) -> Result<()> {
        let mut problems = Problems::default();
        for Planned { load, key, is_on_hub, trained_on, .. } in &self.planned {
            if load.resume.is_none() || load.lora.is_some() {
                if *is_on_hub {
                    host.download(&load.base_model, Download::Weights)?;
                    check_has_tower(load, key)?;
                }
                let base = trained_on.iter().try_for_each(|base| base.check(&load.folder));
                problems.check(base.and_then(|()| Self::check_files(load)));
            }
        }
        problems.finish()
    }

    /// Into workers that both sample and learn.
    pub fn load_into(self, worker: Box<dyn Worker>) -> Result<Box<dyn Worker>> {
        self.load_with(|media| match media {
            Some(store) => Box::new(MediaSender::new(worker, store)),
            None => worker,
        })
    }

    /// Into the worker that `connect` makes, given the store of the items that it is to be sent.
    pub fn load_with(
        self,
        connect: impl FnOnce(Option<Arc<MediaStore>>) -> Box<dyn Worker>,
    ) -> Result<Box<dyn Worker>> {
        let mut worker = connect(self.media);
        for planned in self.planned {
            worker.load(Box::new(planned.load))?;
        }
        Ok(worker)
    }
}

/// A model in one file shows only once it is downloaded that it lacks the tower which was planned.
fn check_has_tower(Load { folder, base_model, .. }: &Load, key: &str) -> Result<()> {
    if folder.spec.tower.is_none() || !lacks_tower(&folder.path, &folder.spec) {
        return Ok(());
    }
    Err(Error::new(
        base_model,
        "the download shows that the model's weights were saved without its vision tower",
        format!(
            "run the command again to use the model on text; in training, +{key}.language_model_only=true does so from the start"
        ),
    ))
}

/// Special tokens that no conversation holds need none: a pad token is often added to a tokenizer
/// without resizing the model.
fn needed_embeddings(tokenizer: &Tokenizer) -> usize {
    let is_special = |id: u32| tokenizer.decode(&[id], true).is_ok_and(|text| text.is_empty());
    let last_ordinary = (0..tokenizer.vocab_size() as u32).rfind(|&id| !is_special(id));
    let turns = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "a"}));
    let conversation = tokenizer.render(&turns, &[], true).and_then(|text| tokenizer.encode(&text));
    let ids = conversation.into_iter().flatten().chain(last_ordinary).chain(tokenizer.eos_ids());
    ids.max().map_or(0, |id| id as usize + 1)
}

fn path_key(role: Role, section: &str) -> String {
    format!("{section}.{}", if role == Role::RewardModel { "model_path" } else { "path" })
}
