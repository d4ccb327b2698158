//! All that the planner, the memory formula, the KV pool and the parameter store know of a network.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::lora::{Lora, Weight};
use crate::mesh::Mesh;
use crate::mixers::{AttentionSpec, MixerSpec};
use crate::modules::{ModuleSpec, ParamKind, ParamSpec, Split};
use crate::tower::TowerSpec;

/// What a model's head gives at each position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// Logits over the vocabulary.
    Tokens,
    /// One number: a critic's value. The head starts at zero if the weights have none.
    Value,
    /// One number, from the head of a trained sequence classifier.
    Reward,
}

/// Whose code computes a network.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackboneKind {
    #[default]
    Native,
    Transformers,
}

/// A length beyond which a backbone would not compute what its model's definition says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PositionLimit {
    pub positions: usize,
    pub cause: String,
}

/// A backbone's sizes, which its layers declare as they are built. They hold for any head, adapter
/// and mesh.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSpec {
    /// The name with which transformers' classes begin, such as `Qwen3`.
    pub family: String,
    pub backbone: BackboneKind,
    pub vocabulary: usize,
    pub hidden: usize,
    /// The longest sequence that the model is meant for, in tokens.
    pub max_positions: usize,
    pub position_limit: Option<PositionLimit>,
    /// Whether the token embedding is also the head that gives logits.
    pub tied_embeddings: bool,
    pub head: HeadSpec,
    /// How the backbone takes visual tokens, if it can.
    pub visual: Option<VisualSpec>,
    /// Why it cannot, if the model has a vision tower all the same.
    pub visual_refusal: Option<String>,
    /// `None` if the model has no vision tower, or if the run leaves it out.
    pub tower: Option<TowerSpec>,
    /// One for each call that a forward pass makes of its mixer, in order.
    pub mixers: Vec<MixerSpec>,
    /// One that begins with the token embedding, one for each layer, and one for the final norm.
    pub buckets: Vec<BucketSpec>,
    /// Pairs of a prefix of the declared names, and what a checkpoint may have in its place.
    pub prefixes: Vec<(String, String)>,
    /// Regular expressions that occur in the names of stored tensors which the backbone does not
    /// use. Those are saved as they came, unless they are a trained tower's.
    pub carried: Vec<String>,
    /// A checksum of the backbone, so that specs also differ if only a constant such as RoPE's
    /// base does. It is never stored.
    pub backbone_checksum: u32,
}

/// The head that gives logits: `scale * (hidden weight' + bias)`, under any soft cap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HeadSpec {
    /// The stored name of its module.
    pub name: String,
    pub bias: bool,
    pub scale: f64,
    /// The stored name of a learned vector [V], which scales each token's logit further.
    pub token_scales: Option<String>,
    /// A logit becomes `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f64>,
}

impl Default for HeadSpec {
    fn default() -> Self {
        Self { name: "lm_head".into(), bias: false, scale: 1.0, token_scales: None, soft_cap: None }
    }
}

/// What a backbone expects of a vision tower's output and of its tokens' positions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VisualSpec {
    /// The hidden states in a row of the tower's output: 1, and one more for each layer that has
    /// one added.
    pub levels: usize,
    /// `None` if a visual token takes one position, as any other does.
    pub mrope: Option<MropeSpec>,
}

/// M-RoPE gives each visual token the positions of its frame, its row and its column.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MropeSpec {
    /// The time positions in a second of video. `None` is one for each frame.
    pub tokens_per_second: Option<f32>,
}

/// Modules whose gradients are complete at the same point of a backward pass, and their activations.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BucketSpec {
    /// A new adapter's values are keyed by its index among all parameters, so the order is fixed.
    pub modules: Vec<ModuleSpec>,
    /// The activations that are kept for the backward pass, unless they are recomputed.
    pub saved: Vec<Width>,
    /// The further activations that exist only while this layer computes.
    pub transient: Vec<Width>,
    /// Set if the layer is a mixture of experts.
    pub routing: Option<RoutingSpec>,
}

/// A router, which sends each token to `top_k` of the layer's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutingSpec {
    pub experts: usize,
    pub top_k: usize,
}

/// The values for each token in one activation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Width {
    /// Every tensor-parallel worker has them all.
    Replicated(usize),
    /// The tensor-parallel workers divide them.
    Partitioned(usize),
    /// They divide `count` heads of `width` values, or repeat them if there are more workers.
    Heads { count: usize, width: usize },
    /// Partitioned values that only a GPU holds, in f32 for any model: those of a kernel's twin.
    GpuScratch(usize),
}

/// Where a module is in a [`ModelSpec`], and so in the parameter store.
#[derive(Debug, Clone, Copy)]
pub struct ModuleId {
    pub bucket: usize,
    pub index: usize,
}

impl ModelSpec {
    pub fn begin_bucket(&mut self) {
        self.buckets.push(BucketSpec::default());
    }

    /// The bucket that was begun last.
    pub fn bucket(&mut self) -> &mut BucketSpec {
        self.buckets.last_mut().expect("a bucket was begun")
    }

    /// Adds a module to the bucket that was begun last.
    pub fn declare(&mut self, module: impl Into<ModuleSpec>) -> ModuleId {
        let id = ModuleId { index: self.bucket().modules.len(), bucket: self.buckets.len() - 1 };
        self.bucket().modules.push(module.into());
        id
    }

    /// Adds a call of the mixer, and returns the index by which the layer names it.
    pub fn declare_mixer(&mut self, mixer: MixerSpec) -> usize {
        self.mixers.push(mixer);
        self.mixers.len() - 1
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.mixers.iter().filter_map(MixerSpec::attention)
    }

    /// Each router, with the index of its bucket.
    pub fn routers(&self) -> impl Iterator<Item = (usize, RoutingSpec)> {
        self.buckets.iter().enumerate().filter_map(|(index, bucket)| Some((index, bucket.routing?)))
    }

    /// Whether all peers enter every forward and backward pass together, since they hold parts of
    /// each other's weights.
    pub fn is_in_lock_step(&self, mesh: Mesh) -> bool {
        mesh.shards > 1 || (mesh.expert > 1 && self.weights().any(|it| it.experts.is_some()))
    }

    pub fn layers(&self) -> usize {
        self.buckets.len() - 2
    }

    /// The indices of the tower's buckets in the parameter store.
    pub fn tower_buckets(&self) -> Range<usize> {
        let count = self.tower.as_ref().map_or(0, |tower| tower.buckets.len());
        self.buckets.len()..self.buckets.len() + count
    }

    /// The weight of each of the backbone's modules, beginning with the token embedding.
    pub fn weights(&self) -> impl Iterator<Item = &ParamSpec> {
        self.buckets.iter().flat_map(|bucket| &bucket.modules).map(|module| &module.weight)
    }

    /// transformers' tensors in those weights, and then in the tower's.
    pub fn tensors(&self) -> impl Iterator<Item = Weight<'_>> {
        let of_tower = self.tower.iter().flat_map(|tower| tower.buckets.iter().flatten());
        let modules = self.buckets.iter().flat_map(|bucket| &bucket.modules).chain(of_tower);
        modules.flat_map(ModuleSpec::tensors)
    }

    /// What `lora` has outside the tower.
    pub fn backbone_adapter(&self, lora: &Lora) -> Lora {
        let mut lora = lora.clone();
        for weight in self.tensors().filter(|weight| weight.is_in_tower()) {
            lora.targets.remove(weight.name);
        }
        lora
    }

    /// A declared name, and then what it becomes under each of the other [prefixes](Self::prefixes).
    pub fn spellings(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let others = (self.prefixes.iter())
            .filter_map(|(own, other)| Some(format!("{other}{}", name.strip_prefix(own)?)));
        Vec::from_iter([name.to_owned()].into_iter().chain(others)).into_iter()
    }

    /// Replaces the prefix `from` in the names of all modules that were declared.
    pub fn rename_prefix(&mut self, from: &str, to: &str) {
        let modules = self.buckets.iter_mut().flat_map(|bucket| &mut bucket.modules);
        let params = modules.flat_map(|it| [&mut it.weight].into_iter().chain(&mut it.bias));
        for form in params.flat_map(ParamSpec::forms_mut).filter(|it| it.name.starts_with(from)) {
            form.name.replace_range(..from.len(), to);
        }
    }

    /// The name of the weight of the head that gives logits.
    pub fn head_weight(&self) -> String {
        format!("{}.weight", self.head.name)
    }

    /// The name of the token embedding.
    pub fn embedding(&self) -> &str {
        self.buckets[0].modules[0].weight.name()
    }

    /// Each bucket's modules. The head for `output` ends the backbone's last, unless it is the
    /// embedding. A tied head's bias then goes with the embedding. Any token scales follow the head,
    /// and the tower's buckets come last.
    pub fn modules_with_head(&self, output: Output) -> Vec<Vec<ModuleSpec>> {
        let scalar = |param: ParamSpec| param.of_kind(ParamKind::ScalarHead);
        let mut modules = Vec::from_iter(self.buckets.iter().map(|bucket| bucket.modules.clone()));
        let HeadSpec { name, bias, token_scales, .. } = &self.head;
        let bias =
            bias.then(|| ParamSpec::vector(format!("{name}.bias"), self.vocabulary, Split::Rows));
        let head = match output {
            Output::Tokens if self.tied_embeddings => {
                modules[0][0].bias = bias;
                None
            }
            Output::Tokens => {
                let shape = [self.vocabulary, self.hidden];
                let weight = ParamSpec::matrix(self.head_weight(), shape, Split::Rows);
                Some(ModuleSpec { bias, ..weight.into() })
            }
            Output::Value | Output::Reward => Some(ModuleSpec {
                weight: scalar(ParamSpec::matrix(
                    "score.weight",
                    [1, self.hidden],
                    Split::Replicated,
                )),
                bias: Some(scalar(ParamSpec::vector("score.bias", 1, Split::Replicated))),
                takes_lora: false,
            }),
        };
        modules[self.layers() + 1].extend(head);
        if let (Some(name), Output::Tokens) = (token_scales, output) {
            let scales = ParamSpec::vector(name.clone(), self.vocabulary, Split::Rows);
            modules[self.layers() + 1].push(scales.into());
        }
        modules.extend(self.tower.iter().flat_map(|tower| tower.buckets.clone()));
        modules
    }
}
