//! Router replay: which pass records a step's routes, and whether the actor's later passes use them.

use ferl_algo::Needs;
use ferl_base::{Error, Result};
use ferl_config::{RouterReplay, Settings};
use ferl_protocol::{ModelSpec, Role, RouteSource, RouteTree, Routes, Sequence, Worker};

use crate::plan::check_has_routers;

/// The requests of each sampler whose routes are recorded only to be compared with the learner's.
/// All of them would take 2 bytes for each token, layer and chosen expert.
const COMPARED_REQUESTS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Sampling,
    Scoring(Role),
}

/// The routes of one step. The plan's, which has none yet, is cloned for each.
#[derive(Clone, Default)]
pub(super) struct StepRoutes {
    /// `None` for a model without experts.
    source: Option<RouteSource>,
    is_replayed: bool,
    /// The expert ids in one token's routes.
    width: usize,
    tree: RouteTree,
}

impl StepRoutes {
    pub fn new(settings: &Settings, spec: &ModelSpec, needs: &Needs) -> Result<Self> {
        let mode = settings.actor.router_replay.mode;
        let records_all = settings.rollout.enable_rollout_routing_replay;
        for (key, is_set) in [
            ("actor.router_replay.mode", mode != RouterReplay::Disabled),
            ("rollout.enable_rollout_routing_replay", records_all),
        ] {
            if is_set {
                check_has_routers(key, spec)?;
            }
        }
        if mode == RouterReplay::R2 && settings.algorithm.rollout_correction.bypass_mode {
            return Err(Error::new(
                "actor.router_replay.mode",
                "R2 records routes in the pass for old log-probs, which bypass_mode leaves out",
                "use R3, which replays the sampler's routes",
            ));
        }
        let sampler = |requests| RouteSource::Sampler { requests };
        let (source, is_replayed) = match mode {
            RouterReplay::R3 => (sampler(usize::MAX), true),
            // Without that pass there is one update, whose own routes are those of the old policy.
            RouterReplay::R2 if needs.pass_of(Role::Actor) => (RouteSource::Scoring, true),
            _ => (sampler(if records_all { usize::MAX } else { COMPARED_REQUESTS }), false),
        };
        let width = spec.routers().map(|(_, router)| router.top_k).sum();
        Ok(Self { source: (width > 0).then_some(source), is_replayed, width, ..Self::default() })
    }

    /// Starts to record, if `stage` is the source of this run's routes.
    pub fn begin(&self, stage: Stage, worker: &mut dyn Worker) -> Result<()> {
        self.source_in(stage).map_or(Ok(()), |source| worker.record_routes(source))
    }

    pub fn end(&mut self, stage: Stage, worker: &mut dyn Worker) -> Result<()> {
        if self.source_in(stage).is_some() {
            self.tree = worker.take_routes()?;
        }
        Ok(())
    }

    fn source_in(&self, stage: Stage) -> Option<RouteSource> {
        self.source.filter(|source| match source {
            RouteSource::Sampler { .. } => stage == Stage::Sampling,
            RouteSource::Scoring => stage == Stage::Scoring(Role::Actor),
        })
    }

    /// The sequence as `role` gets it. The routes are the actor's, so other models choose their own.
    pub fn attach(&self, role: Role, sequence: Sequence) -> Sequence {
        if role != Role::Actor {
            return sequence;
        }
        let mut experts = self.tree.along(sequence.inputs());
        // A system prompt that it shares with a recorded request would swamp the comparison.
        if !self.is_replayed && experts.len() < sequence.prompt.len() * self.width {
            experts = Default::default();
        }
        Sequence {
            routes: Routes { experts, is_replayed: self.is_replayed },
            further: sequence.further.into_iter().map(|part| self.attach(role, part)).collect(),
            ..sequence
        }
    }
}
