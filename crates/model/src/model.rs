use std::rc::Rc;

use ferl_kernels::{Heads, Segment, matmul, matmul_into};
use ferl_params::{Params, ProcessGroups};
use ferl_protocol::{Axis, HeadSpec, ModelSpec, Output};
use tch::{Device, Kind, Tensor};

use crate::backbone::{Backbone, Tape};
use crate::input::DeviceInput;
use crate::mixer::{Mixer, Packed, distinct_heads};
use crate::tower::Tower;

/// One worker's parameters, the backbone that computes with them, and the linear head on top of it.
pub struct Model {
    pub params: Params,
    pub backbone: Rc<dyn Backbone>,
    pub tower: Option<Rc<dyn Tower>>,
}

impl Model {
    pub fn spec(&self) -> &ModelSpec {
        self.params.spec()
    }

    pub fn process_groups(&self) -> &ProcessGroups {
        &self.params.process_groups
    }

    pub fn options(&self) -> (Kind, Device) {
        self.params.options()
    }

    /// Each shape of attention that this worker computes.
    pub fn heads(&self) -> Vec<Heads> {
        distinct_heads(&self.params)
    }

    /// The id that a reward model passes over at the end of a text.
    pub fn ignored_pad(&self) -> Option<u32> {
        self.params.folder.pad_id().filter(|_| self.params.output == Output::Reward)
    }

    /// The number of logits at each position, over all workers.
    pub fn output_width(&self) -> usize {
        if self.params.output == Output::Tokens { self.spec().vocabulary } else { 1 }
    }

    /// The final hidden states [outputs, D].
    pub fn forward(&self, input: &DeviceInput, mixer: &mut dyn Mixer) -> Tensor {
        self.params.begin_forward();
        let hidden = self.backbone.forward(&self.params, input, mixer);
        self.params.free_layers();
        hidden
    }

    /// [`Self::forward`] on packed sequences, saving what [`Self::backward`] needs.
    pub fn forward_with_tape<'a>(
        &self,
        input: DeviceInput,
        segments: &'a [Segment],
        recompute: bool,
    ) -> (Tensor, Tape<'a>) {
        self.params.begin_forward();
        let packed = Packed::new(&self.params, segments);
        self.backbone.clone().forward_with_tape(&self.params, input, packed, recompute)
    }

    /// Adds to the backbone's gradients, from what [`Self::head_backward`] returned.
    pub fn backward(&mut self, tape: Tape, d_hidden: &Tensor) {
        if self.params.output == Output::Tokens {
            self.process_groups().all_reduce(Axis::Tensor, d_hidden);
        }
        self.params.begin_backward();
        tape(&mut self.params, d_hidden);
        self.params.end_backward();
    }

    /// Applies the head to `hidden` [T, D], into the f32 `logits` [T, local outputs].
    pub fn head(&self, hidden: &Tensor, logits: &mut Tensor) {
        self.project(hidden, logits);
        if let Some(scales) = self.params.token_scales() {
            *logits *= &scales.value;
        }
        match self.scale_and_cap() {
            (1.0, None) => {}
            (scale, None) => *logits *= scale,
            (scale, Some(cap)) => {
                *logits *= scale / cap;
                let _ = logits.tanh_();
                *logits *= cap;
            }
        }
    }

    /// The linear part of [`Self::head`].
    fn project(&self, hidden: &Tensor, logits: &mut Tensor) {
        let head = self.params.head();
        matmul_into(logits, hidden, &head.weight.value.tr());
        if let Some(bias) = &head.bias {
            *logits += &bias.value;
        }
    }

    /// A scalar head has neither.
    fn scale_and_cap(&self) -> (f64, Option<f64>) {
        let HeadSpec { scale, soft_cap, .. } = self.spec().head;
        if self.params.output == Output::Tokens { (scale, soft_cap) } else { (1.0, None) }
    }

    /// Adds to the head's gradient, and returns that of `hidden` through this worker's `logits`,
    /// which `to_gradient` overwrites with their own gradient.
    pub fn head_backward(
        &mut self,
        mut logits: Tensor,
        hidden: &Tensor,
        to_gradient: impl FnOnce(&mut Tensor),
    ) -> Tensor {
        let (scale, cap) = self.scale_and_cap();
        // The slope of `cap * tanh(x / cap)` is `1 - (its value / cap)²`.
        let slopes = cap.map(|cap| {
            let mut slopes = logits.square();
            slopes *= -cap.powi(-2);
            slopes += 1.0;
            slopes
        });
        to_gradient(&mut logits);
        if let Some(slopes) = slopes {
            logits *= slopes;
        }
        if scale != 1.0 {
            logits *= scale;
        }
        if let Some(scales) = self.params.token_scales() {
            if let Some(mut gradient) = scales.gradient() {
                // Computed again, since a scale may be zero and so cannot be divided out.
                let mut unscaled = logits.empty_like();
                self.project(hidden, &mut unscaled);
                unscaled *= &logits;
                gradient += unscaled.sum_dim_intlist(0, false, Kind::Float);
            }
            logits *= &scales.value;
        }
        let (head, d_logits) = (self.params.head(), logits.to_kind(hidden.kind()));
        if let Some(bias) = &head.bias {
            bias.add_bias_gradient(&d_logits);
        }
        head.weight.add_product_gradient(&d_logits, hidden);
        matmul(&d_logits, &head.weight.value)
    }
}
