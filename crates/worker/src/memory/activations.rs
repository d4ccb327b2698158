//! The activations of a pass, as bytes on one worker for each token of the whole micro-batch.

use ferl_protocol::{BucketSpec, Mesh, MixerSpec, ModelSpec, RoutingSpec, Split, Width};

use super::Footprint;
use super::inventory::distinct;

/// The rows that a worker is planned to receive for its experts, for each hundred that even routes
/// would give it. No token is dropped, so routes can exceed this.
const RECEIVED_PERCENT: usize = 125;

/// The bytes of indices that sort a received row among the local experts.
const ARRIVAL_BYTES: u64 = 24;

/// Bytes for each row that a worker computes.
#[derive(Clone, Copy, Default)]
struct Block {
    /// Kept for the backward pass.
    saved: u64,
    /// Only while the block computes.
    transient: u64,
}

/// Bytes for each token of a micro-batch.
pub(super) struct Activations {
    pub forward: u64,
    pub training: u64,
    pub recomputing: u64,
}

impl Footprint {
    /// Activations for each token of a forward pass, in which only one block's exist at a time.
    pub fn forward_per_token(self, spec: &ModelSpec) -> u64 {
        self.activations(spec).forward
    }

    /// Activations for each token of a forward and backward pass.
    pub fn training_per_token(self, spec: &ModelSpec, recompute: bool) -> u64 {
        let Activations { training, recomputing, .. } = self.activations(spec);
        if recompute { recomputing } else { training }
    }

    pub(super) fn activations(self, spec: &ModelSpec) -> Activations {
        let sum_and_max = |(saved, most): (u64, u64), (block, count): (Block, u64)| {
            (saved + count * block.saved, most.max(block.saved + block.transient))
        };
        let layers = spec.buckets.iter().map(|layer| (self.of_layer(spec, layer), 1));
        let mixers = distinct(&spec.mixers).into_iter();
        let mixers = mixers.map(|(mixer, count)| (self.of_context_exchange(mixer), count));
        let (layers, mixers) = (layers.fold((0, 0), sum_and_max), mixers.fold((0, 0), sum_and_max));
        // A visual token's features exist in its item and in the pass.
        let forward = layers.1 + mixers.1 + 2 * self.tower(spec).features;
        let inputs = (spec.hidden * spec.layers()) as u64 * self.precision.bytes();
        let per_token = |per_row: u64| per_row.div_ceil(self.mesh.context as u64);
        // The block at work also has its gradients, and the allocator some gaps.
        Activations {
            forward: per_token(forward),
            training: per_token(layers.0 + mixers.0 + 3 * forward),
            recomputing: per_token(inputs + 3 * forward),
        }
    }

    fn of_layer(self, spec: &ModelSpec, layer: &BucketSpec) -> Block {
        let routing = layer.routing.filter(|_| self.mesh.expert > 1);
        let exchange = routing.map(|it| self.of_expert_exchange(spec, layer, it));
        let Block { saved, transient } = exchange.unwrap_or_default();
        Block {
            saved: saved + self.bytes(&layer.saved),
            transient: transient + self.bytes(&layer.transient),
        }
    }

    /// What divided experts add to their layer. The rows that arrive are kept, since they would
    /// have to be sent again, and exist twice while they are sorted.
    fn of_expert_exchange(
        self,
        spec: &ModelSpec,
        layer: &BucketSpec,
        RoutingSpec { experts, top_k }: RoutingSpec,
    ) -> Block {
        let weights = layer.modules.iter().map(|module| &module.weight);
        let projections = weights.filter(|it| it.experts.is_some() && it.split == Split::Rows);
        let projected = self.bytes(&[Width::Partitioned(projections.map(|it| it.rows()).sum())]);
        let row = self.bytes(&[Width::Replicated(spec.hidden)]);
        // The first worker may have one expert more than others. None gets more than all rows.
        let most_experts = experts.next_multiple_of(self.mesh.expert);
        let percent = (RECEIVED_PERCENT * most_experts / experts).min(100 * self.mesh.expert);
        let of_rows = |percent: usize, bytes: u64| (top_k * percent) as u64 * bytes / 100;
        Block {
            saved: of_rows(percent, row + ARRIVAL_BYTES) + of_rows(percent - 100, projected),
            transient: of_rows(percent, row) + of_rows(percent - 100, row + projected / 2),
        }
    }

    /// What context workers add to a mixer. Its projections are saved as they were exchanged, which
    /// takes more if key heads repeat or heads divide unevenly. They are sent from a copy.
    fn of_context_exchange(self, mixer: &MixerSpec) -> Block {
        let workers = self.mesh.context;
        if workers == 1 {
            return Block::default();
        }
        let inputs = |mesh| mixer.context_widths(mesh).map(|widths| widths.input);
        let undivided: usize = inputs(Mesh { context: 1, ..self.mesh }).sum();
        // Flash attention saves its output too, beside the rows that it was sent back as.
        let kept = (mixer.context_widths(self.mesh))
            .map(|widths| widths.input + usize::from(self.is_gpu) * widths.output);
        let saved = workers * kept.max().unwrap_or(0) - undivided;
        let bytes = |values| self.bytes(&[Width::Replicated(values)]);
        Block { saved: bytes(saved), transient: bytes(inputs(self.mesh).sum()) }
    }

    /// What this worker holds of these activations, for each row.
    fn bytes(self, activations: &[Width]) -> u64 {
        let local = |width: &Width| match *width {
            Width::Replicated(values) => values,
            Width::Partitioned(values) => values.div_ceil(self.mesh.tensor),
            Width::Heads { count, width } => count.div_ceil(self.mesh.tensor) * width,
            Width::GpuScratch(_) if !self.is_gpu => 0,
            Width::GpuScratch(values) => {
                (4 * values).div_ceil(self.mesh.tensor * self.precision.bytes() as usize)
            }
        };
        activations.iter().map(local).sum::<usize>() as u64 * self.precision.bytes()
    }
}
