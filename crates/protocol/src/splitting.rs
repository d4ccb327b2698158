//! Which meshes can hold a model. Each reason for a refusal is a clause for the user.

use crate::mesh::Mesh;
use crate::modules::Split;
use crate::spec::ModelSpec;

impl ModelSpec {
    /// Whether `mesh` can hold this model, or else why not. A model without experts ignores the
    /// expert axis.
    pub fn check_mesh(&self, mesh: Mesh) -> Result<(), String> {
        if mesh.tensor > 1 {
            self.check_tensor(mesh)?;
        }
        if mesh.context > 1 {
            self.check_context(mesh)?;
        }
        if mesh.expert > 1 && self.routers().next().is_some() {
            self.check_expert(mesh)?;
        }
        if mesh.shards > 1 {
            self.check_shards(mesh)?;
        }
        Ok(())
    }

    /// Each worker must have as many KV heads as the others. Other sizes need not divide, if they
    /// leave the last worker at least one row.
    fn check_tensor(&self, Mesh { tensor, .. }: Mesh) -> Result<(), String> {
        // A model that cannot be split at all has a replicated embedding.
        if self.buckets[0].modules[0].weight.split != Split::Rows {
            return Err("the model has no plan for a tensor split".into());
        }
        let mut heads = self.mixers.iter().map(|mixer| mixer.key_heads());
        if let Some(heads) = heads.find(|heads| !heads.is_multiple_of(tensor)) {
            return Err(format!("a tensor split must divide the key-value heads ({heads})"));
        }
        let weights = self.weights().filter(|weight| weight.split == Split::Rows);
        let mut sizes = weights.flat_map(|weight| &weight.parts).map(|part| part.rows);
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

    fn check_expert(&self, _: Mesh) -> Result<(), String> {
        Err("the model's experts cannot be divided among workers".into())
    }

    fn check_shards(&self, _: Mesh) -> Result<(), String> {
        match self.backbone {
            crate::spec::BackboneKind::Native => Ok(()),
            crate::spec::BackboneKind::Transformers => {
                Err("the model's weights cannot be sharded".into())
            }
        }
    }
}
