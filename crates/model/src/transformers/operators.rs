//! All that transformers' module may ask of ferl during one pass.

use std::collections::BTreeMap;

use ferl_kernels::{Dispatch, Norm, Qkv};
use ferl_params::{LowRank, Param, Params, ProcessGroups};
use ferl_protocol::{ModuleId, ParamKind};
use tch::Tensor;

use crate::input::DeviceInput;
use crate::layers::{Embedding, GroupedLinear, Linear, RmsNorm};
use crate::mixer::{Mixer, Packed, SavedAttention};
use crate::routers::Routers;

/// What each call of attention has saved for its backward pass, by the mixer's index.
pub(super) type Attentions = BTreeMap<usize, SavedAttention>;

pub struct Operators<'a> {
    store: Store<'a>,
    mixing: Mixing<'a>,
    pub routers: &'a Routers,
}

pub(super) enum Store<'a> {
    Forward(&'a Params),
    /// A backward pass may run layers forward again.
    Backward(&'a mut Params),
}

pub(super) enum Mixing<'a> {
    Unsaved(&'a mut dyn Mixer),
    Saved(&'a Packed<'a>, &'a mut Attentions),
    /// A vision tower attends in its own way.
    None,
}

impl<'a> Operators<'a> {
    pub(super) fn new(store: Store<'a>, mixing: Mixing<'a>, input: &'a DeviceInput) -> Self {
        Self { store, mixing, routers: &input.routers }
    }

    pub(super) fn without_mixer(store: Store<'a>, routers: &'a Routers) -> Self {
        Self { store, mixing: Mixing::None, routers }
    }

    fn params(&self) -> &Params {
        match &self.store {
            Store::Forward(params) => params,
            Store::Backward(params) => params,
        }
    }

    /// The parameters, with the gradients of module `id` open. On one thread, autograd runs
    /// operations in the reverse of their order, so all later layers are complete by now.
    fn reach(&mut self, id: ModuleId) -> &Params {
        let Store::Backward(params) = &mut self.store else { panic!("not a backward pass") };
        params.reach_bucket(id.bucket);
        params
    }

    /// A weight or a bias, and whether it is trained. A router's weight includes its adapter.
    pub fn parameter(&self, id: ModuleId, is_bias: bool) -> (Tensor, bool) {
        let param = param(self.params(), id, is_bias);
        match router_adapter(self.params(), id).filter(|_| !is_bias) {
            Some(adapter) => (adapter.added_to(&param.value), adapter.a.is_trained()),
            // Autograd may save it, and a view would keep its whole layer until the backward pass.
            None if self.params().frees_in_pass(id.bucket) => {
                (param.value.copy(), param.is_trained())
            }
            None => (param.value.shallow_clone(), param.is_trained()),
        }
    }

    /// The f32 tensor to which a trained parameter's gradient is added. A router with an adapter
    /// has none, and its gradient goes to [`Self::router_backward`].
    pub fn gradient(&mut self, id: ModuleId, is_bias: bool) -> Option<Tensor> {
        param(self.reach(id), id, is_bias).gradient()
    }

    pub fn router_backward(&mut self, id: ModuleId, d_weight: &Tensor) {
        router_adapter(self.reach(id), id).expect("an adapted router").added_to_backward(d_weight);
    }

    pub fn process_groups(&self) -> &ProcessGroups {
        &self.params().process_groups
    }

    /// The token embedding's rows [T, D].
    pub fn embed(&self, ids: &Tensor) -> Tensor {
        Embedding::of_tokens(self.params()).forward(self.params(), ids)
    }

    /// The first bucket's gradients are open for the whole backward pass.
    pub fn embed_backward(&self, ids: &Tensor, d_rows: &Tensor) {
        Embedding::of_tokens(self.params()).backward(self.params(), ids, d_rows);
    }

    /// Module `id` as a linear layer on `x` [T, inputs].
    pub fn linear(&self, id: ModuleId, x: &Tensor) -> Tensor {
        let params = self.params();
        Linear::of(params, id).forward(params, &operand(params, x))
    }

    /// Adds to the layer's gradients, and returns that of `x`.
    pub fn linear_backward(&mut self, id: ModuleId, d_y: &Tensor, x: &Tensor) -> Tensor {
        let params = self.reach(id);
        Linear::of(params, id).backward(params, &operand(params, d_y), &operand(params, x))
    }

    /// Module `id` as the RMS norm of each row of `x`.
    pub fn rms_norm(&self, id: ModuleId, x: &Tensor, norm: Norm) -> Tensor {
        RmsNorm::of(id, norm).forward(self.params(), &operand(self.params(), x))
    }

    /// Adds to the weight's gradient, and returns that of `x`.
    pub fn rms_norm_backward(
        &mut self,
        id: ModuleId,
        d_y: &Tensor,
        x: &Tensor,
        norm: Norm,
    ) -> Tensor {
        let params = self.reach(id);
        RmsNorm::of(id, norm).backward(params, &operand(params, d_y), None, &operand(params, x))
    }

    /// Module `id` as one linear layer for each expert, on the sorted `rows` [T k, inputs].
    pub fn experts(&self, id: ModuleId, rows: &Tensor, dispatch: &Dispatch) -> Tensor {
        let params = self.params();
        GroupedLinear(id).forward(params, &operand(params, rows), dispatch)
    }

    /// Adds to the layers' gradients, and returns that of `rows`.
    pub fn experts_backward(
        &mut self,
        id: ModuleId,
        d_y: &Tensor,
        rows: &Tensor,
        dispatch: &Dispatch,
    ) -> Tensor {
        let params = self.reach(id);
        GroupedLinear(id).backward(params, &operand(params, d_y), &operand(params, rows), dispatch)
    }

    /// Attention [T, H dv] over the rotated projections `qkv` [T, H d + G d + G dv].
    pub fn attend(&mut self, mixer: usize, qkv: &Tensor, sinks: Option<&Tensor>) -> Tensor {
        let qkv = Qkv { sinks, ..Qkv::from(&operand(self.params(), qkv).detach()) };
        match &mut self.mixing {
            Mixing::Unsaved(unsaved) => unsaved.attend(mixer, qkv),
            Mixing::Saved(packed, saved) => {
                let (y, for_backward) = packed.attend_saving(mixer, qkv);
                saved.insert(mixer, for_backward);
                y
            }
            Mixing::None => panic!("this pass has no mixer"),
        }
    }

    /// The gradients of `qkv` and of any sinks.
    pub fn attend_backward(&mut self, mixer: usize, d_y: &Tensor) -> (Tensor, Option<Tensor>) {
        let d_y = operand(self.params(), d_y);
        let Mixing::Saved(packed, saved) = &mut self.mixing else { panic!("not a backward pass") };
        let saved = saved.remove(&mixer).expect("attention has run forward");
        packed.attend_backward(mixer, d_y, &saved)
    }
}

fn param(params: &Params, id: ModuleId, is_bias: bool) -> &Param {
    let module = &params[id];
    if is_bias { module.bias.as_ref().expect("a module with a bias") } else { &module.weight }
}

/// A router is not a linear layer that ferl could replace, so its adapter goes into its weight.
fn router_adapter(params: &Params, id: ModuleId) -> Option<&LowRank> {
    params[id].adapters.first().filter(|_| params[id].weight.spec().kind == ParamKind::Router)
}

/// As the kernels take it. A model may compute some steps in f32, and a gradient may be a view.
fn operand(params: &Params, x: &Tensor) -> Tensor {
    x.to_kind(params.options().0).contiguous()
}
