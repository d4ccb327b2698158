//! Vision-language models whose tower is one linear layer that counts its passes, and pictures for them.

use std::cell::Cell;
use std::sync::Arc;

use ferl_base::Result;
use ferl_media::{Grid, Item, Layout, Modality, Source};
use ferl_model::{Operators, TorchTape, TorchTower, Towers, add_tower, provide_towers};
use ferl_protocol::{ModuleId, ModuleSpec, ParamKind, ParamSpec, Split, TowerPasses};
use serde_json::Value;
use tch::Kind;

use super::families::{hybrid, text_config, write_model_for};
use super::*;

pub const PLACEHOLDER: u32 = 9;
/// The values that the tower reads for each visual token.
const PIXELS: usize = 8;

thread_local! {
    /// The passes of the towers on this thread.
    pub static PASSES: Cell<TowerPasses> = Cell::default();
    /// The passes on this thread that were asked to recompute.
    pub static RECOMPUTED: Cell<usize> = const { Cell::new(0) };
    /// Whether the next backward pass on this thread runs out of memory.
    pub static RUNS_OUT: Cell<bool> = const { Cell::new(false) };
}

struct Toys;

impl Towers for Toys {
    fn describe(&self, _: &Path, config: &str) -> Result<String> {
        let config: Value = serde_json::from_str(config).unwrap();
        let deepstack = config["vision_config"]["deepstack_visual_indexes"].as_array();
        let shape = [24 * (1 + deepstack.map_or(0, Vec::len)), PIXELS];
        let weight = ParamSpec::matrix("model.visual.proj.weight", shape, Split::Replicated);
        let module = ModuleSpec::from(weight.of_kind(ParamKind::Tower));
        let cost = json!({
            "pixels": PIXELS, "block": 10, "saved": 100, "saved_with_recompute": 10, "flops": 9000,
        });
        let spec = json!({"buckets": [[module]], "per_token": cost, "inputs": {}, "constants": ""});
        Ok(json!({"spec": spec, "prefixes": []}).to_string())
    }

    fn check(&self, _: &Path, _: &str) -> Result<()> {
        unreachable!("these models have native backbones")
    }

    fn module(
        &self,
        _: &str,
        _: (Kind, tch::Device),
        bucket: usize,
    ) -> Result<Box<dyn TorchTower>> {
        Ok(Box::new(Toy(ModuleId { bucket, index: 0 })))
    }
}

struct Toy(ModuleId);

fn count(forward: usize, backward: usize) {
    let mut passes = PASSES.get();
    passes += TowerPasses { forward: forward as u64, backward: backward as u64 };
    PASSES.set(passes);
}

impl TorchTower for Toy {
    fn forward(&self, operators: &mut Operators, items: &[&Item]) -> Result<Tensor> {
        Ok(self.forward_with_tape(operators, items, false)?.0)
    }

    fn forward_with_tape(
        &self,
        operators: &mut Operators,
        items: &[&Item],
        recompute: bool,
    ) -> Result<(Tensor, TorchTape)> {
        RECOMPUTED.set(RECOMPUTED.get() + usize::from(recompute));
        let pixels = |item: &&Item| noise(random(item.tensors[0].into()), item.ids.len() * PIXELS);
        let x = Tensor::from_slice(&Vec::from_iter(items.iter().flat_map(pixels)));
        let (x, id, items) = (x.view([-1, PIXELS as i64]), self.0, items.len());
        count(items, 0);
        let y = operators.linear(id, &x).tanh();
        // A tape that outlived its weights would have the wrong slopes.
        let slopes = -y.square() + 1.0;
        let tape = move |operators: &mut Operators, d_y: &Tensor| {
            drop(operators.linear_backward(id, &(d_y * slopes), &x));
            if RUNS_OUT.take() {
                std::panic::resume_unwind(Box::new("CUDA out of memory"));
            }
            count(0, items);
            Ok(())
        };
        Ok((y, Box::new(tape)))
    }
}

/// Qwen2.5-VL, Qwen3-VL with experts and DeepStack, and Qwen3.5 with its recurrent layers.
pub fn write_vision_models() -> [TempDir; 3] {
    let experts = json!({"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 13});
    let layers = ["linear_attention", "full_attention"];
    [
        ("qwen2_5_vl", json!({}), json!({"tokens_per_second": 2})),
        ("qwen3_vl_moe", experts, json!({"deepstack_visual_indexes": [0]})),
        ("qwen3_5", hybrid("qwen3_5_text", layers), json!({})),
    ]
    .map(|(model_type, text, vision)| {
        let mut text = text_config(&text);
        let turned = if model_type == "qwen3_5" { 12 } else { 6 };
        text["head_dim"] = turned.into();
        text["rope_scaling"] = json!({"rope_type": "default", "mrope_section": [1, 1, 1]});
        let config =
            json!({"model_type": model_type, "text_config": text, "vision_config": vision});
        write_model_for(&config, vision_actor)
    })
}

pub fn vision_actor(model: &TempDir) -> Load {
    provide_towers(&Toys);
    std::fs::write(model.path().join("preprocessor_config.json"), "{}").unwrap();
    let mut load = actor(model);
    add_tower(&mut load.folder).unwrap();
    load
}

/// Makes items, each with new ids and a new digest, and gives them to a worker.
pub struct Gallery {
    pub next_id: u32,
}

impl Gallery {
    pub const NEW: Self = Self { next_id: 1 << 31 };

    /// The ids of a picture of 6 x 7 tokens, which is over two KV blocks. Pictures of the same
    /// `subject` have the same pixels.
    pub fn add(&mut self, worker: &mut dyn Worker, subject: u8) -> Vec<u32> {
        let grids = vec![Grid { frames: 1, rows: 6, columns: 7, seconds: 0.0 }];
        let layout = Layout { text: String::new(), placeholder: PLACEHOLDER, grids };
        let ids = self.next_id..self.next_id + layout.visual_tokens();
        self.next_id = ids.end;
        let digest = Source::image(ids.start.to_le_bytes().into()).digest();
        let tensors = vec![subject];
        let item = Item { digest, modality: Modality::Image, ids: ids.clone(), layout, tensors };
        worker.add_media(Arc::new(item)).unwrap();
        ids.collect()
    }
}
