//! One decoder layer.

use ferl_kernels::{Heads, Rotation, add, rotate, swiglu, swiglu_backward};
use tch::Tensor;

use crate::architecture::Architecture;
use crate::linear::{Divided, Linear, Norm};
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
pub(crate) struct Activations {
    input: Tensor,
    /// The inputs of `query_key_norms`.
    raw_query_key: Vec<Tensor>,
    qkv: Tensor,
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

    /// Everything but the last projection. After attention, only the rows in `keep` go on.
    pub fn activate(
        &self,
        input: Tensor,
        rotation: &Rotation,
        keep: Option<&Tensor>,
        attend: impl FnOnce(&Tensor) -> Tensor,
    ) -> Activations {
        let mut qkv = self.qkv.forward(&self.attention_norm.forward(&input));
        let mut raw_query_key = Vec::new();
        for (norm, mut columns) in self.query_key_norms.iter().zip(query_and_key(&qkv, self.heads))
        {
            let raw = columns.copy();
            columns.copy_(&norm.forward(&raw));
            raw_query_key.push(raw);
        }
        rotate(&mut qkv, self.heads.query + self.heads.key_value, rotation);
        let attended = kept(&attend(&qkv), keep);
        let mut middle = self.attention_output.forward(&attended);
        add(&mut middle, &kept(&input, keep));
        let gate_up = self.gate_up.forward(&self.feed_forward_norm.forward(&middle));
        Activations { input, raw_query_key, qkv, attended, middle, gate_up }
    }

    pub fn output(&self, activations: &Activations) -> Tensor {
        let mut output = self.down.forward(&swiglu(&activations.gate_up));
        add(&mut output, &activations.middle);
        output
    }

    /// Adds to the parameters' gradients, and returns that of the input. `attend_backward` maps
    /// the gradient of the attention output, and `qkv`, to the gradient of `qkv`.
    pub fn backward(
        &mut self,
        d_output: &Tensor,
        saved: Activations,
        unrotation: &Rotation,
        keep: Option<&Tensor>,
        attend_backward: impl FnOnce(&Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        let Activations { input, raw_query_key, qkv, attended, middle, gate_up } = saved;
        let d_gate_up = swiglu_backward(&self.down.backward(d_output, &swiglu(&gate_up)), &gate_up);
        let d_normed = self.gate_up.backward(&d_gate_up, &self.feed_forward_norm.forward(&middle));
        let mut d_middle = self.feed_forward_norm.backward(&d_normed, &middle);
        d_middle += d_output;

        let rows = input.size()[0];
        let d_attended = restored(self.attention_output.backward(&d_middle, &attended), keep, rows);
        let mut d_qkv = attend_backward(&d_attended, &qkv);
        rotate(&mut d_qkv, self.heads.query + self.heads.key_value, unrotation);
        let head_norms = self.query_key_norms.iter_mut().zip(&raw_query_key);
        for ((norm, raw), mut d_columns) in head_norms.zip(query_and_key(&d_qkv, self.heads)) {
            let d_raw = norm.backward(&d_columns, raw);
            d_columns.copy_(&d_raw);
        }
        let d_normed = self.qkv.backward(&d_qkv, &self.attention_norm.forward(&input));
        let mut d_input = self.attention_norm.backward(&d_normed, &input);
        d_input += restored(d_middle, keep, rows);
        d_input
    }
}

fn query_and_key(qkv: &Tensor, heads: Heads) -> impl Iterator<Item = Tensor> {
    let (queries, keys) = (heads.query_width() as i64, heads.key_value_width() as i64);
    [(0, queries), (queries, keys)].into_iter().map(|(start, len)| qkv.narrow(1, start, len))
}

fn kept(x: &Tensor, keep: Option<&Tensor>) -> Tensor {
    keep.map_or_else(|| x.shallow_clone(), |rows| x.index_select(0, rows))
}

/// The gradient of [`kept`].
fn restored(d_kept: Tensor, keep: Option<&Tensor>, rows: i64) -> Tensor {
    let Some(keep) = keep else { return d_kept };
    ferl_tensor::zeros([rows, d_kept.size()[1]], (d_kept.kind(), d_kept.device()))
        .index_add_(0, keep, &d_kept)
}
