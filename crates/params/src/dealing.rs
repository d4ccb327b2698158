//! Cuts a model's tensors into files, and deals those out among the workers to write.
//!
//! The files are written in rounds, in which a worker has at most one. All workers gather the next
//! bucket of each file, its writer keeps that on the host, and then the writers write at once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ferl_base::Result;
use ferl_protocol::{Axis, Digests, Rank};
use serde_json::json;
use tch::{Device, Kind, Tensor};

use crate::assembler::Assembler;
use crate::carried::Carried;
use crate::json;
use crate::partition::Partition;
use crate::placement::Placement;
use crate::process_groups::ProcessGroups;
use crate::tensor_file::index_of;
use crate::tensor_writer::{Entry, TensorWriter, dtype};

/// What is gathered at once: the weights of one bucket of the spec, or one of their moments.
pub(crate) struct Batch<'a> {
    pub partitions: Vec<&'a Partition>,
    /// What goes before and after each stored name.
    pub affixes: (&'a str, &'a str),
    /// This worker's local tensor of each partition. All workers call it together.
    pub gather: Box<dyn Fn() -> Vec<Tensor> + 'a>,
}

impl<'a> Batch<'a> {
    fn parts_of(&self, partition: &'a Partition) -> impl Iterator<Item = (String, Placement<'a>)> {
        let (prefix, suffix) = self.affixes;
        partition.stored().map(move |(name, place)| (format!("{prefix}{name}{suffix}"), place))
    }

    fn parts(&self) -> impl Iterator<Item = (String, Placement<'a>)> {
        self.partitions.iter().flat_map(|partition| self.parts_of(partition))
    }

    /// Gives `take` the stored name, the place and the whole values of each part, on `writer` and
    /// on the workers that it joins them with.
    fn join(
        &self,
        writer: Rank,
        groups: &ProcessGroups,
        mut take: impl FnMut(String, &Placement, Tensor),
    ) {
        for (partition, own) in self.partitions.iter().zip((self.gather)()) {
            // The other replicas have done their part by making `own`.
            let peers = partition.spec.experts.map_or(Axis::Peer, |_| Axis::ExpertPeer);
            if groups.rank.index(peers) == writer.index(peers) {
                let parts = partition.join(&own, groups).zip(self.parts_of(partition));
                parts.for_each(|(part, (name, place))| take(name, &place, part));
            }
        }
    }
}

/// The safetensors files of some batches. They are the same in every layout.
pub(crate) struct FileSet<'a> {
    /// The name of a file that has them all.
    path: &'a Path,
    kind: Kind,
    files: Vec<&'a [Batch<'a>]>,
}

/// A file that this worker is writing.
struct OpenFile {
    number: usize,
    assembler: Assembler,
    writer: TensorWriter,
}

impl<'a> FileSet<'a> {
    /// Each file takes as many batches as fit in `limit` bytes, and at least one. Batches that have
    /// parts of one stored tensor stay together.
    pub fn cut(path: &'a Path, kind: Kind, batches: &'a [Batch<'a>], limit: u64) -> Self {
        let mut last_batch = HashMap::new();
        for (at, batch) in batches.iter().enumerate() {
            last_batch.extend(batch.parts().map(|(name, _)| (name, at)));
        }
        let (mut files, mut first, mut last, mut bytes) = (Vec::new(), 0, 0, 0);
        for (at, batch) in batches.iter().enumerate() {
            let lens = batch.parts().map(|(name, place)| (name, place.shape.iter().product()));
            let lens: HashMap<String, usize> = lens.collect();
            let more = (lens.values().sum::<usize>() * kind.elt_size_in_bytes()) as u64;
            if at > last && bytes + more > limit {
                files.push(&batches[first..at]);
                (first, bytes) = (at, 0);
            }
            bytes += more;
            last = lens.keys().map(|name| last_batch[name]).fold(last, usize::max);
        }
        files.push(&batches[first..]);
        Self { path, kind, files }
    }

    /// Returns the digests of this worker's files. Rank 0 writes the first, which also takes what
    /// is `carried`, and any index. An error waits until the last collective is over.
    pub fn write(&self, groups: &ProcessGroups, carried: &Carried) -> Result<Digests> {
        let (workers, mut digests) = (groups.rank.mesh.workers(), Vec::new());
        for first in (0..self.files.len()).step_by(workers) {
            let count = workers.min(self.files.len() - first);
            // Writers that are far apart share no node's link to the disk.
            let writer = |at: usize| Rank { global: at * workers / count, ..groups.rank };
            let round = Vec::from_iter((0..count).map(|at| (first + at, writer(at))));
            digests.extend(self.write_round(&round, groups, carried));
        }
        let digests = digests.into_iter().collect::<Result<Vec<_>>>()?;
        if self.files.len() > 1 && groups.rank.global == 0 {
            self.write_index(carried)?;
        }
        Ok(digests.into_iter().flatten().collect())
    }

    /// `round` has the numbers of some files, each with its writer.
    fn write_round(
        &self,
        round: &[(usize, Rank)],
        groups: &ProcessGroups,
        carried: &Carried,
    ) -> Option<Result<Digests>> {
        let own = round.iter().find(|(_, writer)| *writer == groups.rank);
        let mut file = own.map(|&(number, _)| {
            let (assembler, header) = self.contents(number, carried);
            let writer = TensorWriter::create(&self.path_of(number), self.kind, header.into_iter());
            OpenFile { number, assembler, writer }
        });
        let (before, after) = carried.around(dtype(self.kind));
        if let Some(OpenFile { number: 0, writer, .. }) = &mut file {
            before.iter().for_each(|tensor| tensor.write(writer));
        }
        let steps = round.iter().map(|&(number, _)| self.files[number].len()).max().unwrap_or(0);
        for step in 0..steps {
            let mut kept = Vec::new();
            for &(number, writer) in round {
                let Some(batch) = self.files[number].get(step) else { continue };
                batch.join(writer, groups, |name, place, part| {
                    if let Some(file) = file.as_mut().filter(|file| file.number == number)
                        && let Some(whole) = file.assembler.add(name, place, part)
                    {
                        match round.len() {
                            // No other writer waits for its turn.
                            1 => file.writer.write(&whole),
                            _ => kept.push(whole.to_device(Device::Cpu)),
                        }
                    }
                });
            }
            if let Some(file) = &mut file {
                kept.iter().for_each(|whole| file.writer.write(whole));
            }
        }
        let OpenFile { number, mut writer, .. } = file?;
        if number == 0 {
            after.iter().for_each(|tensor| tensor.write(&mut writer));
        }
        Some(writer.finish().map(|digest| [(self.path_of(number), digest)].into()))
    }

    /// What puts a file's tensors together, and their entries in the order of writing.
    fn contents(&self, number: usize, carried: &Carried) -> (Assembler, Vec<Entry>) {
        let parts = self.files[number].iter().flat_map(Batch::parts);
        let ((assembler, order), dtype) = (Assembler::new(parts, self.kind), dtype(self.kind));
        let (before, after) = if number == 0 { carried.around(dtype) } else { Default::default() };
        let header = (before.into_iter().map(|tensor| tensor.entry))
            .chain(order.into_iter().map(|(name, shape)| Entry { name, dtype, shape }))
            .chain(after.into_iter().map(|tensor| tensor.entry));
        (assembler, header.collect())
    }

    /// Several files are named as transformers names them: `model-00001-of-00004.safetensors`.
    fn name_of(&self, number: usize) -> String {
        let stem = self.path.file_stem().unwrap_or_default().display();
        match self.files.len() {
            1 => format!("{stem}.safetensors"),
            count => format!("{stem}-{:05}-of-{count:05}.safetensors", number + 1),
        }
    }

    fn path_of(&self, number: usize) -> PathBuf {
        self.path.with_file_name(self.name_of(number))
    }

    fn write_index(&self, carried: &Carried) -> Result<()> {
        let (mut files, mut bytes) = (json::Object::new(), 0);
        for number in 0..self.files.len() {
            for entry in self.contents(number, carried).1 {
                bytes += entry.bytes();
                files.insert(entry.name, self.name_of(number).into());
            }
        }
        let index = [("metadata", json!({"total_size": bytes})), ("weight_map", files.into())];
        let index = index.into_iter().map(|(name, value)| (name.to_owned(), value));
        json::write(&index_of(self.path), &index.collect())
    }
}
