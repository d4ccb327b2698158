use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use ferl_kernels::cuda::Gpu;
use ferl_kernels::{Heads, PackedPass, Qkv, Rotation, Segment, matmul, matmul_into};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::architecture::Architecture;
use crate::block::{Activations, Block, kept};
use crate::bucket::Bucket;
use crate::embedding::Embedding;
use crate::folder::ModelFolder;
use crate::input::{Input, Uploaded};
use crate::layout::{Group, Place};
use crate::linear::{Norm, Residual};
use crate::lora::Lora;
use crate::param::{Param, Purpose};
use crate::peers::Peers;
use crate::shape::{Shape, Split};

/// What a model gives at each position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// Logits over the vocabulary.
    Tokens,
    /// One number: a critic's value. The head starts at zero if the weights have none.
    Value,
    /// One number, from the head of a trained sequence classifier.
    Reward,
}

/// One worker's share of a decoder with its head. It holds no memory until it is loaded.
pub struct Model {
    pub(crate) folder: ModelFolder,
    pub(crate) output: Output,
    pub(crate) lora: Option<Lora>,
    pub(crate) peers: Peers,
    embedding: Embedding,
    /// RoPE's, on the device.
    frequencies: OnceCell<Tensor>,
    blocks: Vec<Block>,
    norm: Norm,
    /// `None` if the embedding is the head too.
    head: Option<Param>,
    head_bias: Option<Param>,
    /// For each stage that is trained.
    pub(crate) buckets: BTreeMap<Stage, Bucket>,
    /// The blocks that the present backward pass has left behind.
    pub(crate) reduced_blocks: usize,
}

/// Parameters whose gradients are complete at the same point of a backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Embedding,
    Block(usize),
    /// With the final norm.
    Head,
}

/// What every layer of a pass reads.
struct Pass {
    tokens: Tensor,
    rotation: Rotation,
    outputs: Tensor,
    layers: usize,
}

impl Pass {
    /// Past the last attention no row informs another, so only the wanted ones are computed.
    fn keep(&self, layer: usize) -> Option<&Tensor> {
        (layer + 1 == self.layers).then_some(&self.outputs)
    }
}

/// What a forward pass leaves for the backward pass.
pub struct Tape<'a> {
    pass: Pass,
    attention: PackedPass<'a>,
    layers: Vec<Saved>,
    last_output: Tensor,
}

enum Saved {
    Activations(Activations),
    /// The rest is computed again.
    Input(Tensor),
}

impl Model {
    /// The whole model.
    pub fn new(folder: &ModelFolder, output: Output, lora: Option<&Lora>) -> Self {
        Self::among(Peers::unconnected(Place::ALONE), folder, output, lora)
    }

    /// The architecture [splits over](Architecture::splits_over) the replica's workers.
    pub fn among(peers: Peers, folder: &ModelFolder, output: Output, lora: Option<&Lora>) -> Self {
        let architecture = &folder.architecture;
        let &Architecture { vocabulary, hidden, layers, norm_eps, tied_embeddings, .. } =
            architecture;
        let (head, head_bias) = match output {
            Output::Tokens => {
                let shape = Shape::matrix("lm_head.weight".into(), vocabulary, hidden);
                let head = Param::new(shape.shared(Split::Rows, peers.place), Purpose::Base);
                ((!tied_embeddings).then_some(head), None)
            }
            Output::Value | Output::Reward => (
                Some(Param::new(Shape::matrix("score.weight".into(), 1, hidden), Purpose::Head)),
                Some(Param::new(Shape::vector("score.bias".into(), 1), Purpose::Head)),
            ),
        };
        Self {
            folder: folder.clone(),
            output,
            lora: lora.cloned(),
            embedding: Embedding::new(vocabulary, hidden, &peers),
            frequencies: OnceCell::new(),
            blocks: (0..layers)
                .map(|layer| Block::new(architecture, layer, lora, &peers))
                .collect(),
            norm: Norm::new("model.norm", hidden, norm_eps),
            head,
            head_bias,
            buckets: BTreeMap::new(),
            reduced_blocks: 0,
            peers,
        }
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// The attention heads of this worker.
    pub fn heads(&self) -> Heads {
        self.architecture().heads_of_each(self.peers.size(Group::Tensor))
    }

    pub fn architecture(&self) -> &Architecture {
        &self.folder.architecture
    }

    pub fn output(&self) -> Output {
        self.output
    }

    /// The id that a reward model passes over at the end of a text.
    pub fn ignored_pad(&self) -> Option<u32> {
        let pad = self.folder.config.get("pad_token_id")?.as_u64()?;
        u32::try_from(pad).ok().filter(|_| self.output == Output::Reward)
    }

    /// The number of logits at each position.
    pub fn output_width(&self) -> usize {
        if self.output == Output::Tokens { self.architecture().vocabulary } else { 1 }
    }

    /// The logits that this worker computes.
    pub fn own_outputs(&self) -> Range<usize> {
        if self.output == Output::Tokens { self.peers.share(self.output_width()) } else { 0..1 }
    }

    pub fn options(&self) -> (Kind, Device) {
        (self.embedding.weight.value.kind(), self.embedding.weight.value.device())
    }

    pub(crate) fn params(&mut self) -> impl Iterator<Item = &mut Param> {
        let blocks = self.blocks.iter_mut().flat_map(Block::params);
        let head =
            [&mut self.norm.weight].into_iter().chain(&mut self.head).chain(&mut self.head_bias);
        [&mut self.embedding.weight].into_iter().chain(blocks).chain(head)
    }

    /// In the order of [`Self::params`].
    pub(crate) fn stages(&self) -> impl Iterator<Item = Stage> + use<> {
        let blocks = (0..self.blocks.len()).map(Stage::Block);
        [Stage::Embedding].into_iter().chain(blocks).chain([Stage::Head])
    }

    pub(crate) fn stage(&mut self, stage: Stage) -> impl Iterator<Item = &mut Param> {
        let params = match stage {
            Stage::Embedding => vec![&mut self.embedding.weight],
            Stage::Block(layer) => self.blocks[layer].params().collect(),
            Stage::Head => {
                let head = self.head.iter_mut().chain(&mut self.head_bias);
                [&mut self.norm.weight].into_iter().chain(head).collect()
            }
        };
        params.into_iter()
    }

    /// Folds the LoRA adapter into the weights.
    pub fn merge_adapter(&mut self) {
        self.blocks.iter_mut().for_each(Block::merge_adapters);
        self.lora = None;
    }

    pub fn upload(&self, input: &Input) -> Uploaded {
        Uploaded::new(input, self.options().1)
    }

    fn begin(&self, input: &Uploaded) -> (Pass, Residual) {
        let [tokens, positions, outputs] = input.parts();
        let architecture = self.architecture();
        let frequencies = self.frequencies.get_or_init(|| {
            architecture.rope.frequencies(architecture.heads().width).to_device(tokens.device())
        });
        let rotation = architecture.rope.rotation(frequencies, &positions);
        let embedded = self.embedding.forward(&tokens);
        (Pass { tokens, rotation, outputs, layers: self.blocks.len() }, embedded.into())
    }

    /// The final hidden states [outputs, D]. `attend` maps a layer's `qkv` to its attention output,
    /// which is all that sampling and scoring differ in. After the first, no pass waits for a GPU.
    pub fn forward(
        &self,
        input: &Uploaded,
        mut attend: impl FnMut(usize, Qkv) -> Tensor,
    ) -> Tensor {
        let (pass, mut x) = self.begin(input);
        // Where choosing the wanted rows saves no work, a GPU does it last, in one launch for two.
        let chooses_last = pass.outputs.numel() >= pass.tokens.numel()
            && Gpu::current(pass.tokens.device()).is_some();
        for (layer, block) in self.blocks.iter().enumerate() {
            let keep = pass.keep(layer).filter(|_| !chooses_last);
            x = block
                .output(&block.activate(x, &pass.rotation, keep, |qkv| (attend(layer, qkv), ())));
        }
        kept(self.norm.add_and_forward(x).1, chooses_last.then_some(&pass.outputs))
    }

    fn activate(
        &self,
        layer: usize,
        x: Residual,
        pass: &Pass,
        attention: &PackedPass,
    ) -> Activations {
        self.blocks[layer].activate(x, &pass.rotation, pass.keep(layer), |qkv| {
            let rotated = qkv.rotate();
            let (output, saved_attention) = attention.attend(&rotated.qkv);
            (output, (rotated, saved_attention))
        })
    }

    /// [`Self::forward`] on packed sequences, keeping what [`Self::backward`] needs. With
    /// `recompute`, that is only each block's input.
    pub fn forward_with_tape<'a>(
        &self,
        input: &Input,
        segments: &'a [Segment],
        recompute: bool,
    ) -> (Tensor, Tape<'a>) {
        let attention = PackedPass::new(self.heads(), segments, self.options());
        let (pass, mut x) = self.begin(&self.upload(input));
        let mut layers = Vec::new();
        for (layer, block) in self.blocks.iter().enumerate() {
            let activations = self.activate(layer, x, &pass, &attention);
            x = block.output(&activations);
            layers.push(if recompute {
                Saved::Input(activations.input)
            } else {
                Saved::Activations(activations)
            });
        }
        let (last_output, hidden) = self.norm.add_and_forward(x);
        (hidden, Tape { pass, attention, layers, last_output })
    }

    /// Adds to every trained parameter's gradient, from what [`Self::head_backward`] returned.
    pub fn backward(&mut self, tape: Tape, d_hidden: &Tensor) {
        let Tape { pass, attention, layers, last_output } = tape;
        if self.output == Output::Tokens {
            self.peers.sum(Group::Tensor, d_hidden);
        }
        let mut d_x = self.norm.backward(d_hidden, None, &last_output);
        for (layer, saved) in layers.into_iter().enumerate().rev() {
            let activations = match saved {
                Saved::Activations(activations) => activations,
                Saved::Input(x) => self.activate(layer, x.into(), &pass, &attention),
            };
            self.open(Stage::Block(layer));
            let keep = pass.keep(layer);
            d_x = self.blocks[layer].backward(&d_x, activations, &pass.rotation, keep, &attention);
            self.close(Stage::Block(layer));
            self.reduced_blocks += 1;
        }
        self.embedding.backward(&pass.tokens, &d_x);
        self.reduced_blocks = 0;
    }

    /// Applies the head to `hidden` [T, D], into the f32 `logits` [T, own outputs].
    pub fn head(&self, hidden: &Tensor, logits: &mut Tensor) {
        let weight = self.head.as_ref().unwrap_or(&self.embedding.weight);
        matmul_into(logits, hidden, &weight.value.tr());
        if let Some(bias) = &self.head_bias {
            *logits += &bias.value;
        }
    }

    /// Adds to the head's gradient, and returns that of `hidden` through this worker's logits.
    pub fn head_backward(&mut self, d_logits: &Tensor, hidden: &Tensor) -> Tensor {
        let d_logits = d_logits.to_kind(hidden.kind());
        if let Some(bias) = &mut self.head_bias {
            bias.add_bias_gradient(&d_logits);
        }
        let weight = self.head.as_mut().unwrap_or(&mut self.embedding.weight);
        weight.add_product_gradient(&d_logits, hidden);
        matmul(&d_logits, &weight.value)
    }
}
