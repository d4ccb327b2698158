//! Which meshes can hold a model. Each reason for a refusal is a clause for the user.

use crate::mesh::Mesh;
use crate::mixers::MixerSpec;
use crate::modules::Split;
use crate::spec::{BackboneKind, ModelSpec};

impl ModelSpec {
    /// Whether `mesh` can hold this model, or else why not. A model without experts ignores the
    /// expert axis, and any model's weights can be sharded.
    pub fn check_mesh(&self, mesh: Mesh) -> Result<(), String> {
        if mesh.tensor > 1 {
            self.check_tensor(mesh)?;
        }
        if mesh.context > 1 {
            self.check_context(mesh)?;
        }
        if mesh.expert > 1 {
            self.check_expert(mesh)?;
        }
        Ok(())
    }

    /// Each worker must have as many heads as the others, and whole key heads, which a native
    /// backbone can repeat. Other sizes need not divide, if they leave the last worker a row.
    fn check_tensor(&self, Mesh { tensor, .. }: Mesh) -> Result<(), String> {
        // A model that cannot be split at all has a replicated embedding.
        if self.buckets[0].modules[0].weight.split != Split::Rows {
            return Err("the model has no plan for a tensor split".into());
        }
        let repeats = self.backbone == BackboneKind::Native;
        for (heads, key_heads) in self.mixers.iter().map(MixerSpec::heads) {
            let is_repeated = repeats && tensor.is_multiple_of(key_heads);
            if !key_heads.is_multiple_of(tensor) && !is_repeated {
                let or = if repeats { " or be a multiple of them" } else { "" };
                return Err(format!(
                    "a tensor split must divide the key-value heads ({key_heads}){or}"
                ));
            }
            if !heads.is_multiple_of(tensor) {
                return Err(format!("a tensor split must divide the model's heads ({heads})"));
            }
        }
        let weights = self.weights().filter(|weight| weight.split == Split::Rows);
        let parts = weights.flat_map(|weight| &weight.parts).filter(|part| part.heads.is_none());
        let mut sizes = parts.map(|part| part.rows);
        match sizes.find(|&rows| !rows.is_multiple_of(tensor) && (tensor - 1).pow(2) >= rows) {
            Some(rows) => Err(format!("a matrix of {rows} rows is too small for the tensor split")),
            None => Ok(()),
        }
    }

    /// Each context worker must have a head of every mixer. The heads need not divide.
    fn check_context(&self, Mesh { context, tensor, .. }: Mesh) -> Result<(), String> {
        let mut heads = self.mixers.iter().map(|mixer| mixer.heads_within(tensor).0);
        match heads.find(|&heads| heads < context) {
            Some(heads) => Err(format!(
                "context workers cannot outnumber a tensor-parallel worker's heads ({heads})"
            )),
            None => Ok(()),
        }
    }

    /// Each worker must have an expert of every layer. The experts need not divide.
    fn check_expert(&self, Mesh { expert, .. }: Mesh) -> Result<(), String> {
        let Some(count) = self.weights().filter_map(|weight| weight.experts).min() else {
            return Ok(());
        };
        // Without a router's sizes, the exchange's memory could not be planned.
        if self.routers().next().is_none() {
            return Err("ferl cannot see how the model chooses its experts".into());
        }
        match count < expert {
            true => Err(format!("workers cannot outnumber the experts that they divide ({count})")),
            false => Ok(()),
        }
    }
}
