use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use ferl_base::Stream;
use serde::{Deserialize, Serialize};

use crate::folder::ModelFolder;
use crate::lora::Lora;
use crate::memory::{Offload, PhaseBytes};
use crate::mesh::{Group, Mesh, Rank, Side};
use crate::modules::{Frozen, ParamSpec};
use crate::spec::Output;
use crate::tower::TowerCaches;

/// Names one of a worker's models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    Actor,
    Reference,
    Critic,
    RewardModel,
}

impl Role {
    /// The role's name in verl's folders and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Actor => "actor",
            Self::Reference => "ref",
            Self::Critic => "critic",
            Self::RewardModel => "reward_model",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// The dtype of the arithmetic. Master weights, gradients and log-probs are always f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    Float32,
    Bfloat16,
}

impl Precision {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Float32 => 4,
            Self::Bfloat16 => 2,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkerSpec {
    pub rank: Rank,
    pub side: Side,
    pub device: Device,
    pub precision: Precision,
    pub threads: usize,
    pub sampler: SamplerLimits,
    pub tower_caches: TowerCaches,
    /// The planner's prediction of each phase's peak on a GPU.
    pub predicted: Option<PhaseBytes>,
}

impl WorkerSpec {
    /// The spec of each worker of the mesh, in the order of their ranks.
    pub fn of_each_rank(&self) -> impl Iterator<Item = Self> {
        let mesh = self.rank.mesh;
        (0..mesh.workers()).map(move |global| Self { rank: Rank { mesh, global }, ..self.clone() })
    }

    /// The worker's rank among those of both sides, as torch.distributed counts them.
    pub fn world_rank(&self) -> usize {
        match self.side {
            Side::Samplers { learners } => learners.workers() + self.rank.global,
            Side::Both | Side::Alternating { .. } | Side::Learners { .. } => self.rank.global,
        }
    }

    /// The mesh in which these workers sample, if they do.
    pub fn sampling_mesh(&self) -> Mesh {
        match self.side {
            Side::Alternating { samplers, .. } => samplers,
            _ => self.rank.mesh,
        }
    }

    pub fn world_size(&self) -> usize {
        self.meshes().iter().map(|meshes| meshes[0].workers()).sum()
    }

    /// For each shape of process group on either side, the world ranks of every such group.
    pub fn world_groups(&self) -> BTreeMap<Group, Vec<Vec<usize>>> {
        let (mut all, mut first) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for meshes in self.meshes() {
            let workers = meshes[0].workers();
            let in_world = |ranks: Vec<usize>| ranks.iter().map(|rank| first + rank).collect();
            for group in BTreeSet::from_iter(meshes.into_iter().flat_map(Mesh::groups)) {
                all.entry(group).or_default().extend(group.all_among(workers).map(in_world));
            }
            first += workers;
        }
        all
    }

    /// For each side, the meshes that its workers form.
    fn meshes(&self) -> Vec<Vec<Mesh>> {
        let own = self.rank.mesh;
        match self.side {
            Side::Both => vec![vec![own]],
            Side::Alternating { samplers, .. } => vec![vec![own, samplers]],
            Side::Learners { samplers } => vec![vec![own], vec![samplers]],
            Side::Samplers { learners } => vec![vec![learners], vec![own]],
        }
    }
}

/// The most weights that go from a learner to a sampler at once, and the dtype in which they do.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BucketLimit {
    pub bytes: u64,
    pub precision: Precision,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SamplerLimits {
    pub max_sequences: usize,
    /// The most prompt tokens in one pass.
    pub max_prefill_tokens: usize,
    /// The KV pool's size in blocks. It must hold the longest sequence and one block more.
    pub kv_blocks: usize,
    /// The sequences whose sliding windows and recurrent states the cache has room for, be they
    /// running, kept or snapshots. At least 1.
    pub resident_sequences: usize,
}

impl SamplerLimits {
    /// The limits for a pool of `kv_blocks`. A smaller one has fewer resident sequences in proportion.
    pub fn with_kv_blocks(self, kv_blocks: usize) -> Self {
        let all = self.resident_sequences;
        let share = all.saturating_mul(kv_blocks).div_ceil(self.kv_blocks.max(1));
        Self { kv_blocks, resident_sequences: share.max(1).min(all), ..self }
    }
}

/// How sequences are cut into micro-batches. None of this changes a result beyond rounding.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PassLimits {
    /// Whole groups share a micro-batch up to this many tokens.
    pub preferred_tokens: usize,
    /// The memory for a micro-batch's activations. A group that needs more is split, but a
    /// sequence never is.
    pub bytes: u64,
    /// The same bound in tokens, which a worker lowers when it finds less memory than was planned.
    pub max_tokens: usize,
    /// The user's bounds, which give way to a [long prefix](Self::LONG_PREFIX).
    pub asked_tokens: Option<usize>,
    pub asked_sequences: Option<usize>,
    /// Whether to keep only each layer's input for the backward pass. Unset, the worker does so
    /// where that is less work than splitting groups.
    pub recompute: Option<bool>,
    /// Whether the vision tower keeps as few activations as it can. A worker sets this when an
    /// update runs out of memory while the tower holds them. `recompute` implies it.
    pub recompute_tower: bool,
}

impl PassLimits {
    pub const NONE: Self = Self {
        preferred_tokens: usize::MAX,
        bytes: u64::MAX,
        max_tokens: usize::MAX,
        asked_tokens: None,
        asked_sequences: None,
        recompute: None,
        recompute_tower: false,
    };

    /// Sequences that share this many tokens stay together although the user asked for smaller
    /// micro-batches, since each further one would compute those tokens again.
    pub const LONG_PREFIX: usize = 512;

    /// The most tokens in a micro-batch whose sequences begin with the same `shared` tokens. With
    /// room for twice a long prefix, repeating it never costs more than the rest of the tokens.
    pub fn tokens_with_prefix(self, shared: usize) -> usize {
        let least = if shared >= Self::LONG_PREFIX { 2 * shared } else { 0 };
        self.asked_tokens.map_or(usize::MAX, |asked| asked.max(least)).min(self.max_tokens)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Load {
    pub role: Role,
    pub folder: ModelFolder,
    /// The name under which an adapter's config refers to `folder`.
    pub base_model: String,
    pub output: Output,
    /// The embedding's rows that no token of the tokenizer stands for. They are never sampled.
    pub padding_ids: Vec<u32>,
    pub lora: Option<Lora>,
    /// The folder of the adapter's weights. Without one, a new adapter is drawn from `random`.
    pub adapter: Option<PathBuf>,
    pub random: Stream,
    pub trained: bool,
    /// Whether the routers of a mixture of experts stay as they are.
    pub freeze_routers: bool,
    /// Whether the vision tower and its projector stay as they are.
    pub freeze_tower: bool,
    /// A loaded model of the same base, whose frozen weights this one uses too.
    pub shares_with: Option<Role>,
    /// A folder that `Save` wrote, whose weights and optimiser state replace the initial ones.
    pub resume: Option<PathBuf>,
    /// `Save` cuts weights or moments of more bytes than this into numbered files, between buckets.
    pub file_bytes: u64,
    pub limits: PassLimits,
    pub offload: Offload,
}

impl Load {
    /// How many parameters `rank` holds, and how many of them are trainable.
    pub fn parameter_counts(&self, rank: Rank) -> (u64, u64) {
        let all = self.count_by_bucket(rank, |_| true).iter().sum();
        (all, self.trainable_by_bucket(rank).iter().sum())
    }

    pub fn trainable_by_bucket(&self, rank: Rank) -> Vec<u64> {
        let (routers, tower) = (self.freeze_routers, self.freeze_tower);
        let frozen = Frozen { base: self.lora.is_some(), routers, tower };
        self.count_by_bucket(rank, |param| param.is_trainable(frozen))
    }

    /// How many parameters `rank` holds in each bucket, of the tensors that `counts` accepts.
    pub fn count_by_bucket(&self, rank: Rank, counts: impl Fn(&ParamSpec) -> bool) -> Vec<u64> {
        let buckets = self.folder.spec.modules_with_head(self.output).into_iter().map(|modules| {
            let params = modules.iter().flat_map(|module| module.params(self.lora.as_ref()));
            params.filter(&counts).map(|param| param.local_len(rank) as u64).sum()
        });
        buckets.collect()
    }
}

/// The [`Load::file_bytes`] of every run and export.
pub const FILE_BYTES: u64 = 5_000_000_000;

/// That of the file which says in which numbered file each tensor is.
pub const INDEX_EXTENSION: &str = "safetensors.index.json";

/// What a checkpoint's manifest says of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub bytes: u64,
    pub crc32: u32,
}

/// The tensor files that a worker wrote and made durable.
pub type Digests = BTreeMap<PathBuf, Digest>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    /// The folder of the weights.
    pub weights: PathBuf,
    /// The tensor files' digests, so that the driver need not read them back.
    pub digests: Digests,
}
