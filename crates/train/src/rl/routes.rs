//! Router replay: which pass records routes, and whether the actor's later passes use them.

use std::mem::take;

use ferl_algo::Needs;
use ferl_base::{Error, Result};
use ferl_config::{RouterReplay, Settings};
use ferl_protocol::{ModelSpec, Role, RouteSource, RouteTrees, Routes, Sequence, Worker};

use crate::plan::check_has_routers;

/// The requests of each sampler whose routes are recorded only to be compared with the learner's.
/// All of them would take 2 bytes for each token, layer and chosen expert.
const COMPARED_REQUESTS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Sampling,
    Scoring(Role),
}

/// The routes of this step's groups, and of those that later steps will train on.
#[derive(Default)]
pub(super) struct RouteStore {
    /// `None` for a model without experts.
    source: Option<RouteSource>,
    is_replayed: bool,
    /// The expert ids in one token's routes.
    width: usize,
    /// Whether groups go on between two collections, so that the sampler must keep recording.
    spans_steps: bool,
    trees: RouteTrees,
}

impl RouteStore {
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
        let spans_steps = settings.asynchrony().max_staleness > 0;
        let (source, trees) = ((width > 0).then_some(source), RouteTrees::default());
        Ok(Self { source, is_replayed, width, spans_steps, trees })
    }

    /// Starts to record, if `stage` is the source of this run's routes.
    pub fn begin(&self, stage: Stage, worker: &mut dyn Worker) -> Result<()> {
        self.source_in(stage).map_or(Ok(()), |source| worker.record_routes(source))
    }

    pub fn end(&mut self, stage: Stage, worker: &mut dyn Worker) -> Result<()> {
        let Some(source) = self.source_in(stage) else { return Ok(()) };
        self.trees.merge(worker.take_routes(source)?);
        if stage == Stage::Sampling && !self.spans_steps {
            worker.record_routes(RouteSource::Sampler { requests: 0 })?;
        }
        Ok(())
    }

    /// Frees the routes that no later step needs. The groups that are left were sampled with
    /// `oldest_version` or a later one.
    pub fn end_step(&mut self, oldest_version: Option<u64>) {
        match (self.source, oldest_version) {
            (Some(RouteSource::Sampler { .. }), Some(oldest)) => self.trees.forget_before(oldest),
            _ => self.trees = RouteTrees::default(),
        }
    }

    fn source_in(&self, stage: Stage) -> Option<RouteSource> {
        self.source.filter(|source| match source {
            RouteSource::Sampler { .. } => stage == Stage::Sampling,
            RouteSource::Scoring => stage == Stage::Scoring(Role::Actor),
        })
    }

    /// The sequence as `role` gets it. The routes are the actor's, so other models choose their own.
    /// `versions` are those of its scored tokens.
    pub fn attach(&self, role: Role, sequence: &Sequence, versions: &[u64]) -> Sequence {
        let mut sequence = sequence.clone();
        let versions = match self.source.filter(|_| role == Role::Actor) {
            Some(RouteSource::Sampler { .. }) => versions,
            Some(RouteSource::Scoring) => &[],
            None => return sequence,
        };
        let mut versions = versions.iter().copied();
        let mut further = take(&mut sequence.further);
        sequence.routes = self.routes(&sequence, None, &mut versions);
        let mut before = &sequence;
        for part in &mut further {
            part.routes = self.routes(part, Some(before), &mut versions);
            before = part;
        }
        Sequence { further, ..sequence }
    }

    /// The routes of one of an episode's sequences, which takes its own tokens' `versions`.
    fn routes(
        &self,
        part: &Sequence,
        before: Option<&Sequence>,
        versions: &mut impl Iterator<Item = u64>,
    ) -> Routes {
        let Self { width, is_replayed, .. } = *self;
        let (inputs, first_draw) = (Vec::from_iter(part.inputs()), part.prompt.len() - 1);
        let draws = Vec::from_iter(part.scored().map(|at| first_draw + at).zip(versions));
        let mut experts = self.trees.along(&inputs, &draws, width);
        // A system prompt that it shares with a recorded request would swamp the comparison.
        if !is_replayed && experts.len() < part.prompt.len() * width {
            experts.clear();
        }
        // An episode's history keeps its first routes, so that its sequences share those rows.
        if let Some(before) = before {
            let pairs = before.inputs().zip(&inputs[..first_draw]);
            let shared = pairs.take_while(|(earlier, own)| earlier == *own).count();
            let first = before.routes.experts.iter().take(shared * width);
            experts.iter_mut().zip(first).for_each(|(own, first)| *own = *first);
        }
        Routes { experts: experts.into(), width, is_replayed }
    }
}
