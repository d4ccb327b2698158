//! The settings, under verl's names without `actor_rollout_ref.`.
//!
//! A field's comment is its entry in `docs/settings.md`.

mod actor;
mod algorithm;
mod asynchrony;
mod cluster;
mod data;
mod model;
mod reward;
mod rollout;
mod sft;
mod trainer;
mod vagen;
mod values;

use serde_json::{Map, Value};

pub use actor::*;
pub use algorithm::*;
pub use asynchrony::*;
pub use cluster::*;
pub use data::*;
pub use model::*;
pub use reward::*;
pub use rollout::*;
pub use sft::*;
pub use trainer::*;
pub use vagen::*;
pub use values::*;

settings! {
    /// The settings of `ferl train` and `ferl eval`.
    pub struct Settings {
        data: DataSettings,
        model: ModelSettings,
        actor: ActorSettings,
        r#ref: ReferenceSettings,
        rollout: RolloutSettings,
        /// `false` gives the samplers devices of their own. With no other mode, they are then
        /// [one step off](async.md).
        hybrid_engine: bool = true,
        async_training: AsyncTrainingSettings,
        algorithm: AlgorithmSettings,
        filter: VarianceFilterSettings,
        critic: CriticSettings,
        reward: RewardSettings,
        /// [VAGEN's environments](vagen.md#environments) by name, each as `MODULE.CLASS` or `FILE.py:CLASS`.
        env_registry: Map<String, Value>,
        rollout_manager: RolloutManagerSettings,
        trainer: TrainerSettings,
        ray_kwargs: RaySettings,
    }
}
