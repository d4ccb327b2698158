//! A worker group whose workers are threads, with channels for a network.

use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_protocol::{Answer, Axis, Failure, Rank, Request, Transport, WorkerSpec};
use ferl_worker::{Collectives, LocalWorker, Peers, Pending};
use tch::Tensor;

use crate::WorkerGroup;

/// A worker's channels to and from each member of one of its groups, itself included.
#[derive(Default)]
struct Channels {
    to: Vec<Sender<(&'static str, Tensor)>>,
    from: Vec<Receiver<(&'static str, Tensor)>>,
}

pub struct Network {
    rank: Rank,
    channels: [Channels; 2],
    /// To and from each world rank. A sender waits for its receiver, as NCCL's does.
    links: (Vec<SyncSender<Tensor>>, Vec<Receiver<Tensor>>),
}

/// For each of a world's workers.
pub fn networks(specs: &[WorkerSpec]) -> Vec<Network> {
    let network = |spec: &WorkerSpec| Network {
        rank: spec.rank,
        channels: Default::default(),
        links: Default::default(),
    };
    let mut networks = Vec::from_iter(specs.iter().map(network));
    let pairs = |ranks: Vec<usize>| {
        Vec::from_iter(ranks.iter().flat_map(|&from| ranks.iter().map(move |&to| (from, to))))
    };
    for axis in [Axis::Data, Axis::Tensor] {
        for (from, to) in specs[0].world_groups(axis).into_iter().flat_map(pairs) {
            let (sender, receiver) = channel();
            networks[from].channels[axis as usize].to.push(sender);
            networks[to].channels[axis as usize].from.push(receiver);
        }
    }
    for (from, to) in pairs((0..specs.len()).collect()) {
        let (sender, receiver) = sync_channel(0);
        networks[from].links.0.push(sender);
        networks[to].links.1.push(receiver);
    }
    networks
}

impl Network {
    /// Every member's vector, stacked. It checks what [`Collectives`] promises.
    fn exchange(&self, name: &'static str, axis: Axis, own: &Tensor) -> Result<Tensor> {
        let Channels { to, from } = &self.channels[axis as usize];
        assert!(to.len() > 1 && own.dim() == 1 && own.is_contiguous());
        to.iter().for_each(|to| drop(to.send((name, own.copy()))));
        let parts = from.iter().map(|from| {
            let (their_name, theirs) =
                from.recv().map_err(|_| Error::internal(name, "a peer has gone"))?;
            assert_eq!((their_name, theirs.size(), theirs.kind()), (name, own.size(), own.kind()));
            Ok(theirs)
        });
        Ok(Tensor::stack(&parts.collect::<Result<Vec<_>>>()?, 0))
    }
}

/// Fills `target` with NaN until the collective is waited for, so that an early read shows.
fn deferred(target: &Tensor, result: Tensor) -> Result<Pending> {
    assert!(target.is_contiguous() && target.size() == result.size());
    let mut target = target.shallow_clone().fill_(f64::NAN);
    Ok(Box::new(move || {
        target.copy_(&result);
        Ok(())
    }))
}

impl Collectives for Network {
    fn all_reduce(&self, axis: Axis, values: &Tensor) -> Result<Pending> {
        deferred(values, self.exchange("all_reduce", axis, values)?.sum_dim_intlist(0, false, None))
    }

    fn all_gather(&self, axis: Axis, all: &Tensor, own: &Tensor) -> Result<Pending> {
        deferred(all, self.exchange("all_gather", axis, own)?.view(-1))
    }

    fn reduce_scatter(&self, axis: Axis, own: &Tensor, all: &Tensor) -> Result<Pending> {
        let sum = self.exchange("reduce_scatter", axis, all)?.sum_dim_intlist(0, false, None);
        deferred(own, sum.view([-1, own.size()[0]]).get(self.rank.index(axis) as i64))
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        assert!(values.dim() == 1 && values.is_contiguous());
        let gone = || Error::internal("transfer", "a peer has gone");
        match peers {
            Peers::Receivers(ranks) => {
                let mut sent = ranks.iter().map(|&rank| self.links.0[rank].send(values.copy()));
                sent.try_for_each(|sent| sent.map_err(|_| gone()))?;
                Ok(Box::new(|| Ok(())))
            }
            Peers::Sender(rank) => {
                let theirs = self.links.1[*rank].recv().map_err(|_| gone())?;
                assert_eq!(theirs.kind(), values.kind());
                deferred(values, theirs)
            }
        }
    }
}

struct Threads {
    requests: Vec<Sender<Request>>,
    answers: Receiver<(usize, Result<ferl_protocol::Reply, Failure>)>,
    last_heard: Instant,
}

impl Transport for Threads {
    fn send(&mut self, ranks: Range<usize>, request: &Request) -> Result<()> {
        self.last_heard = Instant::now();
        self.requests[ranks].iter().for_each(|worker| worker.send(request.clone()).unwrap());
        Ok(())
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Answer>> {
        assert!(self.last_heard.elapsed() < Duration::from_secs(120), "the workers are stuck");
        match self.answers.recv_timeout(wait) {
            Err(_) => Ok(None),
            Ok((_, Err(Failure::Collective(error)))) => Err(error),
            Ok((rank, reply)) => Ok(Some(Answer { rank, reply })),
        }
    }
}

pub fn spawn(spec: &WorkerSpec) -> WorkerGroup {
    spawn_with(spec, |_, network| Box::new(network))
}

/// Turns a world rank's network into its collectives, and may inject faults.
pub trait Wrap: Fn(usize, Network) -> Box<dyn Collectives> + Clone + Send + 'static {}

impl<F: Fn(usize, Network) -> Box<dyn Collectives> + Clone + Send + 'static> Wrap for F {}

pub fn spawn_with(spec: &WorkerSpec, wrap: impl Wrap) -> WorkerGroup {
    WorkerGroup::new(spec, spawn_world(spec.of_each_rank().collect(), wrap))
}

pub fn spawn_world(specs: Vec<WorkerSpec>, wrap: impl Wrap) -> Box<dyn Transport> {
    let (answer, answers) = channel();
    let start = |(network, spec): (Network, WorkerSpec)| {
        let (rank, wrap, answer) = (spec.world_rank(), wrap.clone(), answer.clone());
        let (sender, requests) = channel();
        thread::spawn(move || {
            let mut worker = LocalWorker::with_collectives(&spec, wrap(rank, network));
            for request in requests {
                drop(answer.send((rank, worker.serve(request))));
            }
        });
        sender
    };
    let requests = networks(&specs).into_iter().zip(specs).map(start).collect();
    Box::new(Threads { requests, answers, last_heard: Instant::now() })
}
