//! What the summary says of memory on any device.

use ferl_base::{Bytes, count};
use ferl_cluster::WorkerKind;
use ferl_protocol::PassLimits;

use super::limits::{Limits, Passes};
use super::sizing::{Share, Sizing};
use crate::Summary;

impl Sizing<'_> {
    /// Says where the limits are not those that the user asked for, or that a batch could use.
    pub(super) fn describe_adapted(&self, limits: &Limits, summary: &mut Summary) {
        for (model, &passes) in self.models.iter().zip(&limits.passes) {
            if model.trained {
                self.describe_passes(model, passes, summary);
            }
        }
        if limits.sampler.kv_blocks < self.wanted_blocks() {
            let sequences = count(limits.sampler.kv_blocks / self.least_blocks(), "sequence");
            summary.add("adapted", format!("the KV cache holds {sequences} of full length; more run at once while they are shorter"));
        }
    }

    fn describe_passes(
        &self,
        Share { planned, .. }: &Share,
        passes: Passes,
        summary: &mut Summary,
    ) {
        let (key, role, limits) = (planned.key, planned.load.role.name(), passes.limits);
        let mut adapt = |line: String| summary.add("adapted", line);
        if (planned.hints.recompute, limits.recompute) == (Some(false), Some(true)) {
            adapt(format!(
                "{key}.enable_gradient_checkpointing=false: the longest sequence fits only with it"
            ));
        }
        let fitting = (limits.bytes / passes.per_token) as usize;
        if let Some(asked) = limits.asked_tokens.filter(|&asked| asked > fitting) {
            adapt(format!("{asked} tokens in a pass of the {role}: memory allows {fitting}"));
        }
        if self.workload.outgrows(limits) {
            adapt(format!(
                "a micro-batch of the {role} may be larger than asked, so that a prompt of {} tokens or more is not computed for each sample",
                PassLimits::LONG_PREFIX
            ));
        }
    }

    /// The parts of a worker's memory, as the summary lists them. It has `parked` bytes of weights
    /// and optimiser state on the host.
    pub(super) fn parts(&self, limits: &Limits, parked: u64) -> String {
        let parked = match parked {
            0 => String::new(),
            bytes => format!(" ({} of it parked at times)", Bytes(bytes)),
        };
        let in_transit = match self.in_transit() {
            0 => String::new(),
            bytes => format!(", gradients in transit {}", Bytes(bytes)),
        };
        let gathered = match self.gathered() {
            0 => String::new(),
            bytes => format!(", gathered weights {}", Bytes(bytes)),
        };
        let features = match self.feature_cache() {
            0 => String::new(),
            bytes => format!(", image features {}", Bytes(bytes)),
        };
        let (weights, activations) =
            (Bytes(self.weights_and_optimiser()), Bytes(self.activations(limits)));
        let pool = match self.hardware.kind {
            WorkerKind::Learner => String::new(),
            _ => format!(", KV cache {}", Bytes(self.pool_bytes(limits.sampler))),
        };
        let bucket = match self.transfer_bucket() {
            0 => String::new(),
            bytes => format!(", weights in transit {}", Bytes(bytes)),
        };
        let state = self.state_name();
        format!(
            "{state} {weights}{parked}, activations {activations}{pool}{features}{in_transit}{gathered}{bucket}"
        )
    }

    /// What messages call the bytes of [`Self::weights_and_optimiser`].
    pub(super) fn state_name(&self) -> &'static str {
        if self.hardware.kind == WorkerKind::Sampler { "weights" } else { "weights and optimiser" }
    }

    /// How the summary begins its line on memory.
    pub(super) fn estimate(&self, bytes: u64) -> String {
        let each = if self.hardware.shape.workers() > 1 { " for each worker" } else { "" };
        format!("up to about {} of {}{each}", Bytes(bytes), Bytes(self.hardware.memory))
    }
}
