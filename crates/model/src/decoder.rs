//! The native backbone: an embedding, pre-norm layers with RoPE, and a final norm.

use std::cell::OnceCell;
use std::rc::Rc;

use ferl_kernels::Rotation;
use ferl_kernels::cuda::Gpu;
use ferl_params::Params;
use ferl_protocol::{ModelSpec, Split};
use tch::Tensor;

use crate::backbone::{Backbone, Tape};
use crate::config::DecoderConfig;
use crate::input::{DeviceInput, Visual};
use crate::layers::{
    Activations, Context, DecoderLayer, Embedding, FeedForward, Residual, RmsNorm, TokenMixer,
    scaled, select_rows, select_rows_backward,
};
use crate::mixer::{Mixer, Packed};
use crate::rope::{Frequencies, Rope};

#[derive(Debug)]
pub(crate) struct Decoder {
    embedding: Embedding,
    embedding_multiplier: f64,
    rope: Rope,
    /// The leading columns of each head that RoPE turns.
    rotary_width: usize,
    frequencies: OnceCell<Frequencies>,
    layers: Vec<DecoderLayer>,
    norm: RmsNorm,
}

/// What a layer's forward pass leaves for its backward pass.
enum Saved {
    Activations(Activations),
    /// The other activations are recomputed from the layer's input.
    Input(Tensor),
}

impl Decoder {
    /// `parts` builds one layer's token mixer and feed-forward part, given the layer's prefix in tensor
    /// names and its index.
    pub fn new<M: Into<TokenMixer>, F: Into<FeedForward>>(
        spec: &mut ModelSpec,
        config: &DecoderConfig,
        parts: impl Fn(&mut ModelSpec, &str, usize) -> (M, F),
    ) -> Self {
        spec.begin_bucket();
        let embedding = Embedding::new(spec, "model.embed_tokens", spec.vocabulary);
        let layer = |index| {
            DecoderLayer::new(spec, &format!("model.layers.{index}"), config, |spec, prefix| {
                let (mixer, mlp) = parts(spec, prefix, index);
                (mixer.into(), mlp.into())
            })
        };
        let layers = (0..config.layers).map(layer).collect();
        spec.begin_bucket();
        let norm = RmsNorm::new(spec, "model.norm", spec.hidden, config.norm, Split::Replicated);
        let (rope, rotary_width) = (config.rope.clone(), config.rotary_width);
        Self {
            embedding,
            embedding_multiplier: config.embedding_multiplier,
            rope,
            rotary_width,
            frequencies: OnceCell::new(),
            layers,
            norm,
        }
    }

    fn embed(&self, params: &Params, input: &DeviceInput) -> Residual {
        let mut x = self.embedding.forward(params, &input.tokens);
        if let Some(visual) = &input.visual {
            visual.replace_embeddings(&mut x);
        }
        scaled(&x, self.embedding_multiplier).into()
    }

    fn embed_backward(&self, params: &Params, input: &DeviceInput, d_x: &Tensor) {
        let mut d_x = scaled(d_x, self.embedding_multiplier);
        if let Some(visual) = &input.visual {
            d_x = visual.replace_embeddings_backward(&d_x);
        }
        self.embedding.backward(params, &input.tokens, &d_x);
    }

    /// The output of the layer at `index`, with any features that DeepStack adds to it.
    fn output<A>(
        &self,
        params: &Params,
        input: &DeviceInput,
        index: usize,
        activations: &Activations<A>,
    ) -> Residual {
        let mut x = self.layers[index].output(params, activations);
        if let Some(visual) = &input.visual {
            visual.add_after(index, &mut x.branch);
        }
        x
    }

    fn rotation(&self, positions: &Tensor) -> Rotation {
        let frequencies = self
            .frequencies
            .get_or_init(|| self.rope.frequencies(self.rotary_width, positions.device()));
        self.rope.rotation(frequencies, positions)
    }

    /// After the last token mixer no row informs another, so only the `wanted` rows need go on.
    fn kept_rows<'a>(&self, layer: usize, wanted: Option<&'a Tensor>) -> Option<&'a Tensor> {
        wanted.filter(|_| layer + 1 == self.layers.len())
    }
}

/// The wanted rows, to be selected either after the last token mixer or after the final norm.
struct Selection<'a> {
    early: Option<&'a Tensor>,
    late: Option<&'a Tensor>,
}

impl<'a> Selection<'a> {
    /// Routers must see every row, since their routes and their load are recorded. So must features
    /// that are added to the last layer's output, which go by row.
    fn new(params: &Params, input: &'a DeviceInput, prefers_late: bool) -> Self {
        let spec = params.spec();
        let adds_last = |visual: &Visual| visual.added_levels(spec.hidden) >= spec.layers();
        let is_late = prefers_late
            || spec.routers().next().is_some()
            || input.visual.as_ref().is_some_and(adds_last);
        Self {
            early: (!is_late).then_some(&input.outputs),
            late: is_late.then_some(&input.outputs),
        }
    }
}

impl Backbone for Decoder {
    fn forward(&self, params: &Params, input: &DeviceInput, mixer: &mut dyn Mixer) -> Tensor {
        let rotation = &self.rotation(&input.positions);
        let mut x = self.embed(params, input);
        // Where selecting the wanted rows saves no work, a GPU does it last, in one launch for two.
        let selects_last = input.outputs.numel() >= input.tokens.numel()
            && Gpu::current(input.tokens.device()).is_some();
        let Selection { early, late } = Selection::new(params, input, selects_last);
        for (index, layer) in self.layers.iter().enumerate() {
            let keep = self.kept_rows(index, early);
            let context = Context { params, rotation, routers: &input.routers, keep };
            let activations =
                layer.activate(context, x, |part, x| (part.forward(context, x, mixer), ()));
            x = self.output(params, input, index, &activations);
        }
        select_rows(self.norm.add_and_forward(params, x).1, late)
    }

    fn forward_with_tape<'a>(
        self: Rc<Self>,
        params: &Params,
        input: DeviceInput,
        packed: Packed<'a>,
        recompute: bool,
    ) -> (Tensor, Tape<'a>) {
        let rotation = self.rotation(&input.positions);
        let mut x = self.embed(params, &input);
        let mut saved = Vec::new();
        let Selection { early, late } = Selection::new(params, &input, false);
        for (index, layer) in self.layers.iter().enumerate() {
            let keep = self.kept_rows(index, early);
            let context = Context { params, rotation: &rotation, routers: &input.routers, keep };
            let activations = layer.activate_packed(context, x, &packed);
            x = self.output(params, &input, index, &activations);
            saved.push(match recompute {
                true => Saved::Input(activations.input),
                false => Saved::Activations(activations),
            });
        }
        let (last_output, hidden) = self.norm.add_and_forward(params, x);
        let hidden = select_rows(hidden, late);
        let tape = move |params: &mut Params, d_hidden: &Tensor| {
            let Selection { early, late } = Selection::new(params, &input, false);
            let d_hidden =
                select_rows_backward(d_hidden.shallow_clone(), late, last_output.size()[0]);
            let mut d_x = self.norm.backward(params, &d_hidden, None, &last_output);
            for (index, (layer, saved)) in self.layers.iter().zip(saved).enumerate().rev() {
                let (rotation, routers, keep) =
                    (&rotation, &*input.routers, self.kept_rows(index, early));
                let activations = match saved {
                    Saved::Activations(activations) => activations,
                    Saved::Input(x) => layer.activate_packed(
                        Context { params, rotation, routers, keep },
                        x.into(),
                        &packed,
                    ),
                };
                if let Some(visual) = &input.visual {
                    visual.add_after_backward(index, &d_x);
                }
                d_x = params.backward_layer(index, |params| {
                    layer.backward(
                        Context { params, rotation, routers, keep },
                        &d_x,
                        activations,
                        &packed,
                    )
                });
            }
            self.embed_backward(params, &input, &d_x);
        };
        (hidden, Box::new(tape))
    }
}
