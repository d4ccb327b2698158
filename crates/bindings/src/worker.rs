//! A worker's process, on top of `ferl._ray.collectives`.

use std::io;
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use ferl_base::{Error, Result};
use ferl_cluster::{Gpu, Torch};
use ferl_plugins::{Launcher, PluginFiles};
use ferl_protocol::{Device, Group, WorkerSpec};
use ferl_train::host_functions;
use ferl_worker::{Collectives, Parts, Peers, Pending};
use pyo3::prelude::*;
use tch::{Kind, Tensor};

use crate::errors::attached;

/// Serves the driver. Standard input is the listening socket to which it connects.
pub fn serve(token: String, python: PathBuf, torch: Py<PyAny>) -> Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned();
    let listener = TcpListener::from(socket.map_err(|error| Error::internal("worker", error))?);
    let new_launcher = Arc::new(move |reward: &_| {
        Ok(Launcher::new(&python, host_functions(reward)?, PluginFiles::default()))
    });
    ferl_cluster::serve(listener, token, new_launcher, &PyTorch(torch))
}

struct PyTorch(Py<PyAny>);

impl Torch for PyTorch {
    fn gpu(&self) -> Result<Gpu> {
        let (name, memory) = attached(|py| self.0.bind(py).call_method0("gpu")?.extract())?;
        Ok(Gpu { name, memory })
    }

    fn gpu_memory(&self) -> Result<u64> {
        attached(|py| self.0.bind(py).call_method0("gpu_memory")?.extract())
    }

    fn open_store(&self, address: Option<IpAddr>) -> Result<String> {
        let address = address.map(|address| address.to_string());
        attached(|py| self.0.bind(py).call_method1("open_store", (address,))?.extract())
    }

    fn join(&self, store: &str, spec: &WorkerSpec) -> Result<Box<dyn Collectives>> {
        let (kinds, groups): (_, Vec<_>) = spec.world_groups().into_iter().unzip();
        let on_gpu = spec.device != Device::Cpu;
        let arguments = (store, spec.world_rank(), spec.world_size(), groups, on_gpu);
        let object = attached(|py| self.0.call_method1(py, "join", arguments))?;
        Ok(Box::new(PyCollectives { object, kinds }))
    }
}

struct PyCollectives {
    object: Py<PyAny>,
    /// Python knows a shape of group by its index here.
    kinds: Vec<Group>,
}

impl PyCollectives {
    fn kind(&self, group: Group) -> Option<usize> {
        self.kinds.iter().position(|&known| known == group)
    }

    /// Python gets the tensors' addresses, so they are kept alive until the collective has ended.
    fn start(
        &self,
        name: &str,
        peers: impl for<'py> IntoPyObject<'py>,
        tensors: &[&Tensor],
    ) -> Result<Pending> {
        let spans = tensors.iter().map(|tensor| span(tensor)).collect::<Result<Vec<_>>>()?;
        let wait = attached(|py| match spans[..] {
            [values] => self.object.call_method1(py, name, (peers, values)),
            _ => self.object.call_method1(py, name, (peers, spans[0], spans[1])),
        })?;
        let mut in_flight = InFlight(tensors.iter().map(|tensor| tensor.shallow_clone()).collect());
        Ok(Box::new(move || {
            attached(move |py| wait.call0(py).map(drop))?;
            in_flight.release();
            Ok(())
        }))
    }
}

/// A collective's tensors. If it is abandoned, torch may still write to them, so they are leaked.
struct InFlight(Vec<Tensor>);

impl InFlight {
    fn release(&mut self) {
        self.0.clear();
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.drain(..).for_each(std::mem::forget);
    }
}

impl Collectives for PyCollectives {
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        self.start("all_reduce", self.kind(group), &[values])
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        self.start("all_gather", self.kind(group), &[all, own])
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        self.start("reduce_scatter", self.kind(group), &[own, all])
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        let peers = (self.kind(group), received.lens.to_vec(), sent.lens.to_vec());
        self.start("all_to_all", peers, &[received.values, sent.values])
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        match peers {
            Peers::Receiver(rank) => self.start("send", *rank, &[values]),
            Peers::Sender(rank) => self.start("receive", *rank, &[values]),
        }
    }
}

/// A tensor's address, its size in bytes and torch's name for its dtype.
fn span(tensor: &Tensor) -> Result<(usize, usize, &'static str)> {
    let dtype = match (tensor.kind(), tensor.is_contiguous()) {
        (Kind::Float, true) => "float32",
        (Kind::Double, true) => "float64",
        (Kind::BFloat16, true) => "bfloat16",
        _ => return Err(Error::internal("worker", format!("cannot exchange {tensor:?}"))),
    };
    Ok((tensor.data_ptr() as usize, tensor.numel() * tensor.kind().elt_size_in_bytes(), dtype))
}
