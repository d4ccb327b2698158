//! Qwen3-Next, a hybrid with experts, one of them shared, in all of its layers or in some.

use std::rc::Rc;

use ferl_base::Result;
use ferl_params::json::Fields;
use ferl_protocol::ModelSpec;

use super::Family;
use super::hybrid::{self, Hybrid};
use super::qwen3_moe::sparse_or_dense;
use crate::backbone::Backbone;
use crate::layers::{MoeOptions, Projections};

pub const FAMILY: Family =
    Family { name: "Qwen3Next", model_type: "qwen3_next", fields: hybrid::FIELDS, build };

fn build(fields: Fields, spec: &mut ModelSpec) -> Result<Rc<dyn Backbone>> {
    let own =
        [hybrid::EXPERT_FIELDS, &["decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"]];
    let hybrid = Hybrid::parse(fields, &own.concat(), spec)?;
    let normalises = fields.get("norm_topk_prob")?.unwrap_or(true);
    let experts = MoeOptions { normalises, ..hybrid::experts(fields)? };
    Ok(hybrid.build(spec, Projections::Interleaved, sparse_or_dense(fields, experts)?))
}
