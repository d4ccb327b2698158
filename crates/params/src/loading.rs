//! Reads a worker's partition of a model from Hugging Face's and PEFT's files.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use ferl_base::{Result, Stream};
use ferl_protocol::{Frozen, Output};
use safetensors::Dtype;
use tch::Tensor;

use crate::bucket::Bucket;
use crate::carried::Carried;
use crate::checksums::checksum;
use crate::param::{Param, TensorOptions};
use crate::sources::Sources;
use crate::store::Params;
use crate::tensor_file::{TensorFiles, Values};

impl Params {
    /// Checks the files' headers against the config: nothing missing, misshapen or left over.
    pub fn check_files(&mut self, adapter: Option<&Path>) -> Result<()> {
        self.open_sources(adapter)?.check(self.all().map(|param| &param.partition))
    }

    /// Also gives each parameter the form that it has in those files.
    fn open_sources(&mut self, adapter: Option<&Path>) -> Result<Sources> {
        let sources = Sources::open(&self.folder, self.output, adapter)?;
        for Param { partition, .. } in self.all() {
            partition.forms = sources.forms(&partition.spec);
        }
        Ok(sources)
    }

    /// Reads the weights. A new adapter is drawn from `random`.
    ///
    /// A worker reads the masters that it updates, and the frozen weights that it keeps.
    pub fn load(
        &mut self,
        adapter: Option<&Path>,
        options: TensorOptions,
        train: bool,
        random: Stream,
    ) -> Result<()> {
        let sources = self.open_sources(adapter)?;
        // Keyed by a parameter's index, so reordering parameters changes a new adapter's values.
        let streams = self
            .all()
            .zip(0..)
            .map(|(param, index)| (param.spec().name().to_owned(), random.child(index)));
        let streams: HashMap<String, Stream> = streams.collect();
        for index in 0..self.modules.len() {
            for (partition, span, piece) in self.allocate(index, options, train) {
                let (kind, random) = (partition.spec.kind, streams[partition.spec.name()]);
                partition.fill(span, &piece, |values| sources.read(values, kind, random))?;
            }
            self.buckets[index].iter_mut().for_each(Bucket::refresh);
        }
        if self.is_first_writer() {
            self.carried = self.find_carried(&sources)?;
            if self.has_adapter() && train {
                // For the adapter's checkpoints, while the files still hold what was just read.
                checksum(&self.folder)?;
            }
        }
        match self.output {
            Output::Tokens => sources.check_tie(self.local_outputs()),
            Output::Value | Output::Reward => Ok(()),
        }
    }

    /// What is never trained is saved from its file, since the compute dtype may have rounded it.
    fn find_carried(&mut self, sources: &Sources) -> Result<Carried> {
        let whole_model = Frozen { base: false, ..self.frozen() };
        let (mut frozen, mut written) = (HashSet::new(), HashSet::new());
        for Param { partition, .. } in self.all() {
            let is_written = partition.spec.is_trainable(whole_model);
            let names = if is_written { &mut written } else { &mut frozen };
            names.extend(partition.stored().map(|(name, _)| name));
        }
        Carried::new(&self.folder.path, sources.carried(&frozen, &written))
    }

    /// The bytes that a checkpoint takes over from the model's files. An adapter's takes none.
    pub fn carried_bytes(&mut self) -> Result<u64> {
        if self.has_adapter() {
            return Ok(0);
        }
        let sources = self.open_sources(None)?;
        Ok(self.find_carried(&sources)?.bytes(Dtype::F32))
    }

    /// Lets the model be saved after the folder that it was loaded from is removed.
    pub fn detach_from_files(&mut self) -> Result<()> {
        self.carried.detach()
    }

    /// In place of [`Self::load`], for timing: frozen random weights, made on the device.
    pub fn randomise(&mut self, options: TensorOptions) {
        let deviation = (self.spec().hidden as f64).sqrt().recip();
        for param in self.all() {
            let mut value = param.allocate(options);
            // A norm's weights are near 1.
            param.value = value.normal_(if value.dim() == 1 { 1.0 } else { 0.0 }, deviation);
        }
    }

    /// Reads this worker's shards of what [`Self::save_state`] wrote.
    pub fn load_state<const N: usize>(
        &self,
        path: &Path,
        suffixes: [&str; N],
        state: &mut [[Tensor; N]],
    ) -> Result<()> {
        let files = TensorFiles::open_set(path)?;
        for (bucket, shards) in self.trained().zip(state) {
            for (suffix, shard) in suffixes.iter().zip(shards) {
                let read = |values: Values| {
                    files.read(Values { name: &format!("{}{suffix}", values.name), ..values })
                };
                for (partition, span, piece) in bucket.pieces(shard) {
                    partition.fill(span, &piece, read)?;
                }
            }
        }
        Ok(())
    }
}
