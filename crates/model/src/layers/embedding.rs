use ferl_params::Params;
use ferl_protocol::{Axis, ModelSpec, ModuleId, ParamSpec, Split};
use tch::{Kind, Tensor};

/// A table [rows, D], whose rows the tensor-parallel workers divide.
#[derive(Debug)]
pub struct Embedding {
    id: ModuleId,
    rows: usize,
}

impl Embedding {
    pub fn new(spec: &mut ModelSpec, name: &str, rows: usize) -> Self {
        let weight = ParamSpec::matrix(format!("{name}.weight"), [rows, spec.hidden], Split::Rows);
        Self { id: spec.declare(weight), rows }
    }

    /// The token embedding, with which every spec begins.
    pub(crate) fn of_tokens(params: &Params) -> Self {
        let id = ModuleId { bucket: 0, index: 0 };
        Self { id, rows: params[id].weight.spec().rows() }
    }

    /// A local row for each id, and a mask [T, 1] of the ids whose rows another worker has.
    fn locate(&self, params: &Params, ids: &Tensor) -> (Tensor, Option<Tensor>) {
        let local = params.process_groups.rank.share(self.rows);
        if local.len() == self.rows {
            return (ids.shallow_clone(), None);
        }
        let wanted = ids - local.start as i64;
        let rows = wanted.clamp(0, local.len() as i64 - 1);
        let is_foreign = rows.ne_tensor(&wanted).unsqueeze(1);
        (rows, Some(is_foreign))
    }

    pub fn forward(&self, params: &Params, ids: &Tensor) -> Tensor {
        let (rows, is_foreign) = self.locate(params, ids);
        let x = without(params[self.id].weight.value.index_select(0, &rows), is_foreign);
        params.process_groups.all_reduce(Axis::Tensor, &x);
        x
    }

    pub fn backward(&self, params: &Params, ids: &Tensor, d_x: &Tensor) {
        let (rows, is_foreign) = self.locate(params, ids);
        if let Some(mut gradient) = params[self.id].weight.gradient() {
            let _ = gradient.index_add_(0, &rows, &without(d_x.to_kind(Kind::Float), is_foreign));
        }
    }
}

fn without(x: Tensor, rows: Option<Tensor>) -> Tensor {
    match rows {
        Some(rows) => x.masked_fill(&rows, 0.0),
        None => x,
    }
}
