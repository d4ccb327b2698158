//! The memory of a model's weights: how it is laid out, what this worker keeps, and moving it.

use std::collections::HashMap;

use ferl_protocol::ParamKind;
use tch::Tensor;

use crate::bucket::Bucket;
use crate::flat::{Flat, Holders, Piece};
use crate::param::{Module, Param, TensorOptions};
use crate::ranges::narrow;
use crate::storage::Storage;
use crate::store::Params;

/// Some of a model's weights, in the compute dtype.
pub struct Weights {
    pub storage: Storage,
    /// The layer before which a pass reads them. The tower and the embedding count as the first's,
    /// and the head as the last's. Shards are gathered ahead, and all count as the first's.
    pub layer: usize,
    pub is_trained: bool,
}

impl Params {
    /// Gives memory to those parameters of a bucket that share none with another model. Returns the
    /// pieces that must then be filled: of the masters for trained parameters, and else of the weights.
    pub(crate) fn allocate(
        &mut self,
        index: usize,
        options: TensorOptions,
        train: bool,
    ) -> Vec<Piece<'_>> {
        let (frozen, mesh) = (self.frozen(), self.process_groups.rank.mesh);
        let is_in_tower = index > self.head_bucket();
        let mut vectors = Vec::<((bool, Holders), Vec<&mut Param>)>::new();
        let mut new = Vec::new();
        for param in self.modules[index].iter_mut().flat_map(Module::params) {
            new.push(!param.value.defined());
            if param.value.defined() {
                continue;
            }
            param.is_trained = train && param.spec().is_trainable(frozen);
            let holders = Holders::of(param.spec(), mesh, is_in_tower);
            let is_sharded = holders.shards.is_some() && param.spec().kind != ParamKind::Buffer;
            let key = (param.is_trained, holders);
            match vectors.iter_mut().find(|(other, _)| *other == key) {
                _ if !param.is_trained && !is_sharded => param.value = param.allocate(options),
                Some((_, params)) => params.push(param),
                None => vectors.push((key, vec![param])),
            }
        }
        for ((is_trained, holders), params) in vectors {
            let among = holders.shards.filter(|_| !is_trained).unwrap_or(holders.peers);
            let flat = Flat::new(params, &self.process_groups, holders, among, options);
            match is_trained {
                true => self.buckets[index].push(Bucket::new(flat)),
                false => self.frozen_flats[index].push(flat),
            }
        }
        let frozen = self.held(index).into_iter().zip(self.params_of(index).zip(new));
        let frozen = frozen.filter(|(_, (param, is_new))| *is_new && !param.is_trained);
        let masters = self.buckets[index].iter().flat_map(|bucket| bucket.pieces(&bucket.master));
        frozen.map(|(piece, _)| piece).chain(masters).collect()
    }

    /// The vectors of a bucket. Its other parameters are whole tensors of their own.
    pub(crate) fn flats(&self, index: usize) -> impl Iterator<Item = &Flat> {
        self.buckets[index].iter().map(|bucket| &bucket.flat).chain(&self.frozen_flats[index])
    }

    /// The weights that this worker keeps of each of a bucket's parameters, to read or to write.
    pub(crate) fn held(&self, index: usize) -> Vec<Piece<'_>> {
        let pieces = self.flats(index).flat_map(|flat| flat.pieces(&flat.held, &flat.values));
        let mut pieces: HashMap<_, _> = pieces.map(|piece| (piece.0.spec.name(), piece)).collect();
        let pieces = self.params_of(index).map(|Param { partition, value, .. }| {
            let whole = || (partition, 0..partition.numel(), value.view(-1));
            pieces.remove(partition.spec.name()).unwrap_or_else(whole)
        });
        pieces.collect()
    }

    /// The `wanted` parameters of a bucket, each with its local tensor. All holders of its shards
    /// must call this.
    pub(crate) fn whole_where(
        &self,
        index: usize,
        wanted: impl Fn(&Param) -> bool,
    ) -> Vec<(&Param, Tensor)> {
        let params = Vec::from_iter(self.params_of(index).filter(|param| wanted(param)));
        let is_wanted = |name: &str| params.iter().any(|param| param.spec().name() == name);
        let flats = self.flats(index);
        let flats = flats.filter(|flat| flat.partitions().any(|it| is_wanted(it.spec.name())));
        let mut gathered: HashMap<_, _> =
            flats.flat_map(Flat::whole).map(|(it, value)| (it.spec.name(), value)).collect();
        let tensors = params.iter().map(|&param| {
            let value = gathered.remove(param.spec().name());
            (param, value.unwrap_or_else(|| param.value.shallow_clone()))
        });
        tensors.collect()
    }

    /// All weights that this worker keeps of a loaded model, in the order in which a pass reads them.
    pub fn weights(&self) -> Vec<Weights> {
        let (mut all, last) = (Vec::new(), self.spec().layers() - 1);
        let last = if self.is_sharded() { 0 } else { last };
        let of_tower = self.spec().tower_buckets().map(|index| (index, 0));
        let of_backbone = (0..=self.head_bucket()).map(|at| (at, at.saturating_sub(1).min(last)));
        for (index, layer) in of_tower.chain(of_backbone) {
            let own = self.unflattened(index).map(|param| Storage::of(&param.value));
            let frozen = own.chain(self.frozen_flats[index].iter().map(Flat::storage));
            all.extend(frozen.map(|storage| Weights { storage, layer, is_trained: false }));
            let trained = self.buckets[index].iter().map(Bucket::storage);
            all.extend(trained.map(|storage| Weights { storage, layer, is_trained: true }));
        }
        all
    }

    /// A bucket's parameters that are whole tensors of their own, and so frozen.
    pub(crate) fn unflattened(&self, index: usize) -> impl Iterator<Item = &Param> {
        let is_flat = move |name: &str| {
            self.flats(index).flat_map(Flat::partitions).any(|it| it.spec.name() == name)
        };
        self.params_of(index).filter(move |param| !is_flat(param.spec().name()))
    }

    /// Shares the weights that `other` never changes, so that [`Self::load`] skips them. Sharded
    /// weights are shared by whole vectors, which this model must have all the parameters of.
    pub fn share_frozen(&mut self, other: &Self) {
        self.folder.checksum = other.folder.checksum.clone();
        for index in 0..self.modules.len().min(other.modules.len()) {
            let has = |name: &str| self.params_of(index).any(|own| own.spec().name() == name);
            let flats = other.frozen_flats[index].iter();
            let flats = flats.filter(|flat| flat.partitions().all(|it| has(it.spec.name())));
            self.frozen_flats[index] = flats.map(Flat::shallow_clone).collect();
            let shared = (self.frozen_flats[index].iter().flat_map(Flat::partitions))
                .chain(other.unflattened(index).map(|param| &param.partition));
            let shared = Vec::from_iter(shared.map(|partition| partition.spec.name()));
            for own in self.modules[index].iter_mut().flat_map(Module::params) {
                let name = own.spec().name();
                let other = other.params_of(index).find(|it| it.spec().name() == name);
                if let Some(other) = other.filter(|_| shared.contains(&name)) {
                    own.value = other.value.shallow_clone();
                }
            }
        }
    }

    /// Takes the present values of the weights that `other` trains, a vector at a time.
    pub fn copy_trained(&mut self, other: &Self) {
        let own = (0..self.modules.len()).flat_map(|index| self.held(index));
        let mut own: HashMap<_, _> = own.map(|piece| (piece.0.spec.name(), piece)).collect();
        for (partition, whole) in other.trained().flat_map(|bucket| bucket.flat.whole()) {
            if let Some((_, span, mut piece)) = own.remove(partition.spec.name())
                && !span.is_empty()
            {
                piece.copy_(&narrow(&whole.view(-1), 0, &span));
            }
        }
    }
}
