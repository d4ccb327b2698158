//! The sampler's scan, which takes each sequence's state from its slot and leaves the new one there.

use tch::Tensor;

use super::{plain, tuned};
use crate::backend::Backend;
use crate::cpu::{Isa, with_element};
use crate::cuda::delta::Step;
use crate::flops::matmul_span;
use crate::types::{Recurrence, StateSlots, StateSpan};

/// The spans of one pass, for all its layers.
pub struct PagedScan(Version);

enum Version {
    Tuned(Isa, Vec<StateSpan>),
    /// The spans of one token are apart from the others, so that none is padded to a chunk. Each
    /// part comes with its rows.
    Parts(Vec<(Tensor, Part)>),
}

enum Part {
    Step(Step),
    Plain(plain::Spans),
}

impl PagedScan {
    pub fn new(slots: &StateSlots, spans: &[StateSpan]) -> Self {
        Self::on(Backend::of(&slots.states), slots, spans)
    }

    pub(super) fn on(backend: Backend, slots: &StateSlots, spans: &[StateSpan]) -> Self {
        Self(match backend {
            Backend::Cpu(isa) => Version::Tuned(isa, spans.to_vec()),
            Backend::Plain => {
                let parts = [true, false].map(|is_decoding| Part::new(slots, spans, is_decoding));
                Version::Parts(parts.into_iter().flatten().collect())
            }
        })
    }

    /// The output [T, Hv dv]. It advances the spans' states of `layer`.
    pub fn scan(&self, x: Recurrence, slots: &mut StateSlots, layer: usize) -> Tensor {
        let _span = matmul_span("paged delta rule", x.heads.multiply_adds(x.rows()));
        assert_eq!(x.heads, slots.heads);
        match &self.0 {
            Version::Tuned(isa, spans) => with_element!(x.projections, T => {
                tuned::paged::forward::<T>(*isa, spans, x, slots, layer)
            }),
            Version::Parts(parts) if parts.len() == 1 => parts[0].1.scan(x, slots, layer),
            Version::Parts(parts) => {
                let mut y = x.empty_output();
                for (rows, part) in parts {
                    let own = Recurrence { projections: &x.projections.index_select(0, rows), ..x };
                    let _ = y.index_copy_(0, rows, &part.scan(own, slots, layer));
                }
                y
            }
        }
    }
}

impl Part {
    /// The spans of one token, or else the longer ones. `None` if there are none.
    fn new(slots: &StateSlots, spans: &[StateSpan], is_decoding: bool) -> Option<(Tensor, Self)> {
        let (mut own, mut rows, mut end) = (Vec::new(), Vec::new(), 0);
        for span in spans {
            let start = end;
            end += span.positions.len() as i64;
            if (span.positions.len() == 1) == is_decoding {
                own.push(span.clone());
                rows.extend(start..end);
            }
        }
        let upload = |words: &[i64]| ferl_tensor::vector(words, slots.states.device());
        let step = || Step::new(slots, upload(&DecodeScan::describe(&own, own.len())));
        (!own.is_empty()).then(|| match is_decoding.then(step).flatten() {
            Some(step) => (upload(&rows), Self::Step(step)),
            None => (upload(&rows), Self::Plain(plain::Spans::new(slots, &own))),
        })
    }

    fn scan(&self, x: Recurrence, slots: &mut StateSlots, layer: usize) -> Tensor {
        match self {
            Self::Step(step) => step.launch(x, slots, layer),
            Self::Plain(spans) => spans.forward(x, slots, layer),
        }
    }
}

/// A GPU's scan for a fixed number of decoding rows, whose launches a CUDA graph can record: from
/// pass to pass only the content of one buffer changes.
pub struct DecodeScan(Step);

impl DecodeScan {
    /// Before each pass, the caller copies into `words` what [`Self::describe`] returns. `None`
    /// without the GPU's kernel.
    pub fn new(slots: &StateSlots, words: Tensor) -> Option<Self> {
        Step::new(slots, words).map(Self)
    }

    /// A pass of `rows`, of which the first are the `spans`, of one token each. The others touch no
    /// slot.
    pub fn describe(spans: &[StateSpan], rows: usize) -> Vec<i64> {
        assert!(spans.len() <= rows && spans.iter().all(|span| span.positions.len() == 1));
        let words = spans.iter().map(|span| [span.slot.into(), span.positions.start as i64]);
        words.chain(std::iter::repeat([-1, 0])).take(rows).flatten().collect()
    }

    /// As [`PagedScan::scan`], on the spans that were last described.
    pub fn scan(&self, x: Recurrence, slots: &mut StateSlots, layer: usize) -> Tensor {
        let _span = matmul_span("paged delta rule", x.heads.multiply_adds(x.rows()));
        self.0.launch(x, slots, layer)
    }
}
