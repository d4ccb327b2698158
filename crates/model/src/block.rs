//! One decoder layer.

use ferl_kernels::{
    HeadNorms, Heads, PackedPass, Qkv, Rotary, Rotated, Rotation, SavedTensors, swiglu,
    swiglu_backward,
};
use tch::Tensor;

use crate::architecture::Architecture;
use crate::linear::{Divided, Linear, Norm, Residual};
use crate::lora::Lora;
use crate::param::Param;
use crate::peers::Peers;

pub(crate) struct Block {
    /// This worker's.
    heads: Heads,
    attention_norm: Norm,
    qkv: Linear,
    /// Qwen3 normalises each head's query and key.
    query_key_norms: Vec<Norm>,
    attention_output: Linear,
    feed_forward_norm: Norm,
    gate_up: Linear,
    down: Linear,
}

/// What a block's backward pass reads. Whatever is cheap to compute again is left out.
pub(crate) struct Activations<Saved = (Rotated, SavedTensors)> {
    pub input: Tensor,
    /// Whatever attention keeps.
    attention: Saved,
    // From here on, only the rows that are kept.
    attended: Tensor,
    middle: Tensor,
    gate_up: Tensor,
}

impl Block {
    pub fn new(
        architecture: &Architecture,
        layer: usize,
        lora: Option<&Lora>,
        peers: &Peers,
    ) -> Self {
        let &Architecture { hidden, feed_forward, norm_eps, .. } = architecture;
        let heads = architecture.heads();
        let layer = format!("model.layers.{layer}");
        let (attention, mlp) = (format!("{layer}.self_attn"), format!("{layer}.mlp"));
        let norm = |prefix: &str, name: &str, width| {
            Norm::new(&format!("{prefix}.{name}"), width, norm_eps)
        };
        let widening = |prefix: &str, parts: &[(&str, usize)], bias| {
            Linear::new(prefix, parts, hidden, bias, Divided::Outputs, lora, peers)
        };
        let narrowing = |prefix: &str, name: &str, inputs, bias| {
            Linear::new(prefix, &[(name, hidden)], inputs, bias, Divided::Inputs, lora, peers)
        };
        let qkv = [
            ("q_proj", heads.query_width()),
            ("k_proj", heads.key_value_width()),
            ("v_proj", heads.key_value_width()),
        ];
        let gate_up = [("gate_proj", feed_forward), ("up_proj", feed_forward)];
        let head_norms: &[&str] =
            if architecture.normalises_queries_and_keys() { &["q_norm", "k_norm"] } else { &[] };
        Self {
            heads: architecture.heads_of_each(peers.place.layout.tensor),
            attention_norm: norm(&layer, "input_layernorm", hidden),
            qkv: widening(&attention, &qkv, architecture.qkv_bias),
            query_key_norms: head_norms
                .iter()
                .map(|name| norm(&attention, name, heads.width).on_own_heads())
                .collect(),
            attention_output: narrowing(
                &attention,
                "o_proj",
                heads.query_width(),
                architecture.attention_output_bias,
            ),
            feed_forward_norm: norm(&layer, "post_attention_layernorm", hidden),
            gate_up: widening(&mlp, &gate_up, architecture.feed_forward_bias),
            down: narrowing(&mlp, "down_proj", feed_forward, architecture.feed_forward_bias),
        }
    }

    pub fn params(&mut self) -> impl Iterator<Item = &mut Param> {
        let norms = [&mut self.attention_norm, &mut self.feed_forward_norm]
            .into_iter()
            .chain(&mut self.query_key_norms);
        let linears =
            [&mut self.qkv, &mut self.attention_output, &mut self.gate_up, &mut self.down];
        norms.map(|norm| &mut norm.weight).chain(linears.into_iter().flat_map(Linear::params))
    }

    pub fn merge_adapters(&mut self) {
        for linear in [&mut self.qkv, &mut self.attention_output, &mut self.gate_up, &mut self.down]
        {
            linear.merge_adapters();
        }
    }

    fn rotary<'a>(&'a self, rotation: &'a Rotation) -> Rotary<'a> {
        let norms = match &self.query_key_norms[..] {
            [query, key] => {
                Some(HeadNorms { weights: [&query.weight.value, &key.weight.value], eps: key.eps })
            }
            _ => None,
        };
        Rotary { heads: self.heads, rotation, norms }
    }

    /// Everything but the last projection. After attention, only the rows in `keep` go on.
    pub fn activate<Saved>(
        &self,
        input: Residual,
        rotation: &Rotation,
        keep: Option<&Tensor>,
        attend: impl FnOnce(Qkv) -> (Tensor, Saved),
    ) -> Activations<Saved> {
        let (input, normed) = self.attention_norm.add_and_forward(input);
        let values = self.qkv.forward(&normed);
        drop(normed);
        let (attended, attention) = attend(Qkv { values, rotary: Some(self.rotary(rotation)) });
        let attended = kept(attended, keep);
        let (middle, normed) = self.feed_forward_norm.add_and_forward(Residual {
            branch: self.attention_output.forward(&attended),
            skip: Some(kept(input.shallow_clone(), keep)),
        });
        Activations { input, attention, attended, middle, gate_up: self.gate_up.forward(&normed) }
    }

    pub fn output<Saved>(&self, activations: &Activations<Saved>) -> Residual {
        let branch = self.down.forward(&swiglu(&activations.gate_up));
        Residual { branch, skip: Some(activations.middle.shallow_clone()) }
    }

    /// Adds to the parameters' gradients, and returns that of the input.
    pub fn backward(
        &mut self,
        d_output: &Tensor,
        saved: Activations,
        rotation: &Rotation,
        keep: Option<&Tensor>,
        attention: &PackedPass,
    ) -> Tensor {
        let Activations { input, attention: (rotated, saved_attention), attended, middle, gate_up } =
            saved;
        let d_gate_up = swiglu_backward(&self.down.backward(d_output, &swiglu(&gate_up)), &gate_up);
        let d_normed = self.gate_up.backward(&d_gate_up, &self.feed_forward_norm.forward(&middle));
        let d_middle = self.feed_forward_norm.backward(&d_normed, Some(d_output), &middle);

        let rows = input.size()[0];
        let d_attended = restored(self.attention_output.backward(&d_middle, &attended), keep, rows);
        let mut d_qkv = attention.backward(&d_attended, &rotated.qkv, &saved_attention);
        let d_weights = self.rotary(rotation).backward(&mut d_qkv, &rotated);
        for (norm, d_weight) in self.query_key_norms.iter_mut().zip(d_weights) {
            norm.add_gradient(d_weight);
        }
        let d_normed = self.qkv.backward(&d_qkv, &self.attention_norm.forward(&input));
        self.attention_norm.backward(&d_normed, Some(&restored(d_middle, keep, rows)), &input)
    }
}

pub(crate) fn kept(x: Tensor, keep: Option<&Tensor>) -> Tensor {
    match keep {
        Some(rows) => x.index_select(0, rows),
        None => x,
    }
}

/// The gradient of [`kept`].
fn restored(d_kept: Tensor, keep: Option<&Tensor>, rows: i64) -> Tensor {
    let Some(keep) = keep else { return d_kept };
    ferl_tensor::zeros([rows, d_kept.size()[1]], (d_kept.kind(), d_kept.device()))
        .index_add_(0, keep, &d_kept)
}
