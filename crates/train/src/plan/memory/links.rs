//! The time that collectives take, within a node and between nodes. The rates are assumed.

use ferl_cluster::Shape;
use ferl_protocol::{Axis, Group, Mesh};
use ferl_worker::memory::{Collective, Exchange};

/// Between the GPUs of a node.
const NVLINK_BYTES_PER_S: f64 = 200e9;
/// Between nodes, for each GPU.
const NETWORK_BYTES_PER_S: f64 = 25e9;
/// What a collective between nodes waits for each doubling of its group, however small it is.
const NETWORK_LATENCY_S: f64 = 10e-6;

/// The links among the workers of one mesh.
#[derive(Clone, Copy)]
pub(super) struct Links {
    pub shape: Shape,
    pub mesh: Mesh,
}

/// The seconds of a pass's collectives.
#[derive(Clone, Copy, Default)]
pub(super) struct Transit {
    /// Those of activations, which the next kernel waits for.
    waited: f64,
    /// Those of weights and gradients, which run while another layer computes.
    overlapped: f64,
}

impl Transit {
    /// The seconds of the pass, if its kernels take `computing`.
    pub fn around(self, computing: f64) -> f64 {
        (computing + self.waited).max(self.overlapped)
    }

    /// The seconds if there is no other work to hide them.
    pub fn alone(self) -> f64 {
        self.waited + self.overlapped
    }
}

impl Links {
    /// For a micro-batch of `tokens`, all of which count as scored.
    pub fn transit<'a>(
        self,
        exchanges: impl IntoIterator<Item = &'a Exchange>,
        tokens: f64,
    ) -> Transit {
        let mut transit = Transit::default();
        for it @ &Exchange { axis, collective, calls, .. } in exchanges {
            let seconds = self.seconds(axis, collective, calls, it.sent(tokens, tokens));
            match axis {
                Axis::Tensor | Axis::Context | Axis::Expert => transit.waited += seconds,
                _ => transit.overlapped += seconds,
            }
        }
        transit
    }

    /// For `calls` collectives, in all of which together `bytes` leave each worker.
    pub fn seconds(self, axis: Axis, collective: Collective, calls: u64, bytes: f64) -> f64 {
        let (Group { stride, size }, per_node) =
            (self.mesh.group(axis), self.shape.workers_per_node);
        let within = bytes / NVLINK_BYTES_PER_S;
        if size == 1 || per_node.is_multiple_of(stride * size) {
            return within;
        }
        let (on_node, size) = ((per_node / stride).clamp(1, size) as f64, size as f64);
        let leaving = match collective {
            Collective::AllToAll => (size - on_node) / (size - 1.0),
            // A ring leaves a node once, and the group's members there share that work.
            _ => 1.0 / on_node,
        };
        let latency = calls as f64 * NETWORK_LATENCY_S * size.log2();
        latency + within.max(leaving * bytes / NETWORK_BYTES_PER_S)
    }

    /// For `bytes` that each worker receives from others, which may be on any node.
    pub fn point_to_point(self, bytes: f64) -> f64 {
        bytes / if self.shape.nodes > 1 { NETWORK_BYTES_PER_S } else { NVLINK_BYTES_PER_S }
    }
}
