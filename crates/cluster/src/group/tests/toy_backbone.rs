//! A backbone that is no Llama: learned positions, layers of attention alone, no norm, no RoPE,
//! and a head with a bias, a scale and a soft cap. The sampler,
//! the learner and checkpoints must serve it as they are. Autograd is the oracle.

use std::rc::Rc;

use ferl_base::Result;
use ferl_kernels::Qkv;
use ferl_model::layers::{Embedding, Linear};
use ferl_model::{Backbone, DeviceInput, Family, Mixer, Packed, Tape};
use ferl_params::Params;
use ferl_params::json::Fields;
use ferl_protocol::{AttentionSpec, HeadSpec, MixerSpec, ModelSpec, Width};
use tch::Kind;

use super::sampling::{drain, request};
use super::*;

const TOYS: Families =
    Families::with_native(&[Family { name: "Toy", model_type: "toy", fields: &[], build }]);
const WIDTH: i64 = 16;
const LAYERS: usize = 2;

#[derive(Debug)]
struct Toy {
    tokens: Embedding,
    positions: Embedding,
    /// Each layer's projections into attention and out of it.
    layers: Vec<(Linear, Linear)>,
}

fn build(config: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let width = config.size("width", None)?;
    (spec.hidden, spec.vocabulary, spec.max_positions) = (width, VOCABULARY, 64);
    spec.head = HeadSpec {
        name: "head".into(),
        bias: true,
        scale: 0.7,
        soft_cap: Some(3.0),
        token_scales: None,
    };
    spec.begin_bucket();
    let (tokens, positions) =
        (Embedding::new(spec, "wte", VOCABULARY), Embedding::new(spec, "wpe", 64));
    let layers = (0..LAYERS).map(|layer| {
        spec.begin_bucket();
        spec.bucket().saved.extend([Width::Replicated(width), Width::Partitioned(4 * width)]);
        spec.declare_mixer(MixerSpec::Attention(AttentionSpec::new(1, 1, width)));
        let qkv = ["q", "k", "v"].map(|name| (name, width));
        let qkv = Linear::column_parallel(spec, &format!("h.{layer}"), &qkv, false);
        (qkv, Linear::row_parallel(spec, &format!("h.{layer}.out"), width, false))
    });
    let layers = layers.collect();
    spec.begin_bucket();
    Ok(Rc::new(Toy { tokens, positions, layers }))
}

impl Toy {
    fn embed(&self, params: &Params, input: &DeviceInput) -> Tensor {
        self.tokens.forward(params, &input.tokens)
            + self.positions.forward(params, &input.positions)
    }
}

impl Backbone for Toy {
    fn forward(&self, params: &Params, input: &DeviceInput, mixer: &mut dyn Mixer) -> Tensor {
        let mut x = self.embed(params, input);
        for (layer, (qkv, out)) in self.layers.iter().enumerate() {
            x += out.forward(params, &mixer.attend(layer, Qkv::from(&qkv.forward(params, &x))));
        }
        x.index_select(0, &input.outputs)
    }

    fn forward_with_tape<'a>(
        self: Rc<Self>,
        params: &Params,
        input: DeviceInput,
        packed: Packed<'a>,
        _recompute: bool,
    ) -> (Tensor, Tape<'a>) {
        let (mut x, mut saved) = (self.embed(params, &input), Vec::new());
        for (layer, (qkv, out)) in self.layers.iter().enumerate() {
            let (heads, attention) =
                packed.attend_saving(layer, Qkv::from(&qkv.forward(params, &x)));
            let y = out.forward(params, &heads) + &x;
            saved.push((std::mem::replace(&mut x, y), heads, attention));
        }
        let hidden = x.index_select(0, &input.outputs);
        let tape = move |params: &mut Params, d_hidden: &Tensor| {
            let mut d_x = x.zeros_like().index_add(0, &input.outputs, d_hidden);
            for (layer, (x, heads, attention)) in saved.iter().enumerate().rev() {
                let (qkv, out) = &self.layers[layer];
                d_x += params.backward_layer(layer, |params| {
                    let d_heads = out.backward(params, &d_x, heads);
                    qkv.backward(params, &packed.attend_backward(layer, d_heads, attention).0, x)
                });
            }
            self.tokens.backward(params, &input.tokens, &d_x);
            self.positions.backward(params, &input.positions, &d_x);
        };
        (hidden, Box::new(tape))
    }
}

fn write_toy() -> TempDir {
    let mut rows = vec![("wpe".to_owned(), 64)];
    rows.extend(["wte", "head"].map(|name| (name.to_owned(), VOCABULARY as i64)));
    for layer in 0..LAYERS {
        rows.extend(["q", "k", "v", "out"].map(|name| (format!("h.{layer}.{name}"), WIDTH)));
    }
    let tensors = rows.into_iter().zip(0..).map(|((name, rows), key)| {
        let values = Tensor::from_slice(&noise(random(key), (rows * WIDTH) as usize));
        (format!("{name}.weight"), values.view([rows, WIDTH]) * 0.5)
    });
    let bias = ("head.bias".to_owned(), Tensor::from_slice(&noise(random(99), VOCABULARY)));
    let tensors = tensors.chain([bias]);
    let (folder, config) = (TempDir::new().unwrap(), json!({"model_type": "toy", "width": WIDTH}));
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Tensor::write_safetensors(&Vec::from_iter(tensors), folder.path().join("model.safetensors"))
        .unwrap();
    folder
}

/// The log-prob and the entropy of each response token, from the sequence alone.
fn oracle(weights: &Tensors, prompt: &[u32], response: &[u32], temperature: f32) -> [Tensor; 2] {
    let weight = |name: &str| &weights[&format!("{name}.weight")];
    let ids = Vec::from_iter(prompt.iter().chain(response).map(|&id| i64::from(id)));
    let (len, ids) = (ids.len() as i64, Tensor::from_slice(&ids));
    let mut x = weight("wte").index_select(0, &ids) + weight("wpe").narrow(0, 0, len);
    for layer in 0..LAYERS {
        let project = |name, x: &Tensor| x.matmul(&weight(&format!("h.{layer}.{name}")).tr());
        let [q, k, v] = ["q", "k", "v"].map(|name| project(name, &x));
        let scores = q.matmul(&k.tr()) / (WIDTH as f64).sqrt();
        let scores = &scores + scores.full_like(f64::NEG_INFINITY).triu(1);
        x = project("out", &scores.softmax(1, Kind::Float).matmul(&v)) + x;
    }
    let (start, count) = (prompt.len() as i64, response.len() as i64);
    let logits = x.narrow(0, start - 1, count).matmul(&weight("head").tr()) + &weights["head.bias"];
    let logits = (logits * 0.7 / 3.0).tanh() * 3.0;
    let all = (logits / f64::from(temperature)).log_softmax(1, Kind::Float);
    let chosen = all.gather(1, &ids.narrow(0, start, count).unsqueeze(1), false).view(-1);
    [chosen, -(all.exp() * &all).sum_dim_intlist(1, false, Kind::Float)]
}

#[test]
fn a_toy_backbone_samples_learns_and_resumes() {
    let (model, llama) = (write_toy(), write_model("llama"));
    let open = |path: &Path| TOYS.open(path, &Default::default()).unwrap();
    let load = Load { folder: open(model.path()), ..actor(&llama) };
    let start = |load: &Load| -> Box<dyn Worker> {
        let spec = spec(Mesh::SINGLE, Precision::Float32);
        let mut worker: Box<dyn Worker> = Box::new(LocalWorker::new(&spec).with_families(TOYS));
        worker.load(Box::new(load.clone())).unwrap();
        worker
    };
    let mut worker = start(&load);
    let weights = read(&model.path().join("model.safetensors"));
    weights.values().for_each(|weight| drop(weight.set_requires_grad(true)));

    let request = request(1, 4);
    worker.submit(vec![request.clone()]).unwrap();
    let completions = drain(worker.as_mut()).0;
    assert_eq!(completions.len(), 4);
    let (prompt, mut rows) = (request.prompt, Vec::new());
    for (done, row) in completions.into_iter().zip(0..) {
        let terms = oracle(&weights, &prompt, &done.tokens, request.params.temperature);
        assert!(terms[0].allclose(&Tensor::from_slice(&done.log_probs), 1e-4, 1e-4, false));
        // The loss of `update`.
        let slopes = |key| Tensor::from_slice(&noise(random(row).child(key), done.tokens.len()));
        (terms[0].dot(&slopes(0)) + terms[1].dot(&slopes(1))).backward();
        rows.push(Sequence::new(prompt.clone(), done.tokens.into()));
    }

    worker.update(update(&load, rows.clone())).unwrap();
    let moments = weights.iter().map(|(name, it)| (format!("{name}.exp_avg"), it.grad() * 0.1));
    assert_close(&state(worker.as_mut(), Role::Actor).1, &moments.collect(), 1e-4, "gradients");

    let checkpoint = TempDir::new().unwrap();
    let saved = worker.save(Role::Actor, checkpoint.path().into()).unwrap();
    assert_eq!(open(&saved.weights).spec, load.folder.spec);
    let resumed = start(&Load { resume: Some(checkpoint.path().into()), ..load.clone() });
    let [expected, actual] = [worker, resumed].map(|mut worker| {
        worker.update(update(&load, rows.clone())).unwrap();
        state(worker.as_mut(), Role::Actor).0
    });
    assert_close(&actual, &expected, 0.0, "the step after a resume");
    assert!(weights.iter().all(|(name, initial)| !actual[name].equal(initial)));
}
