//! A worker group whose workers are threads, with channels for a network.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use ferl_base::{Error, Result};
use ferl_protocol::{Answer, Failure, Group, Rank, Request, Transport, WorkerSpec};
use ferl_worker::{Collectives, LocalWorker, Parts, Peers, Pending};
use tch::{Kind, Tensor};

use crate::WorkerGroup;

/// A worker's channels to and from each member of one of its groups, itself included.
#[derive(Default)]
struct Channels {
    to: Vec<Sender<(&'static str, Tensor)>>,
    from: Vec<Receiver<(&'static str, Tensor)>>,
}

pub struct Network {
    rank: Rank,
    channels: BTreeMap<Group, Channels>,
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
    for (group, all) in specs[0].world_groups() {
        for (from, to) in all.into_iter().flat_map(pairs) {
            let (sender, receiver) = channel();
            networks[from].channels.entry(group).or_default().to.push(sender);
            networks[to].channels.entry(group).or_default().from.push(receiver);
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
    fn exchange(&self, name: &'static str, group: Group, own: &Tensor) -> Result<Tensor> {
        let Channels { to, from } = &self.channels[&group];
        assert!(to.len() > 1 && own.dim() == 1 && own.is_contiguous());
        to.iter().for_each(|to| drop(to.send((name, own.copy()))));
        let parts = from.iter().map(|from| receive(from, name, own.numel(), own.kind()));
        Ok(Tensor::stack(&parts.collect::<Result<Vec<_>>>()?, 0))
    }
}

/// A member's next vector, which must be for the same collective.
fn receive(from: &Receiver<(&str, Tensor)>, name: &str, len: usize, kind: Kind) -> Result<Tensor> {
    let (their_name, theirs) = from.recv().map_err(|_| Error::internal(name, "a peer has gone"))?;
    assert_eq!((their_name, theirs.numel(), theirs.kind()), (name, len, kind));
    Ok(theirs)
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
    fn all_reduce(&self, group: Group, values: &Tensor) -> Result<Pending> {
        deferred(
            values,
            self.exchange("all_reduce", group, values)?.sum_dim_intlist(0, false, None),
        )
    }

    fn all_gather(&self, group: Group, all: &Tensor, own: &Tensor) -> Result<Pending> {
        deferred(all, self.exchange("all_gather", group, own)?.view(-1))
    }

    fn reduce_scatter(&self, group: Group, own: &Tensor, all: &Tensor) -> Result<Pending> {
        let sum = self.exchange("reduce_scatter", group, all)?.sum_dim_intlist(0, false, None);
        deferred(own, sum.view([-1, own.size()[0]]).get(group.index(self.rank.global) as i64))
    }

    fn all_to_all(&self, group: Group, received: Parts, sent: Parts) -> Result<Pending> {
        let Channels { to, from } = &self.channels[&group];
        let lens = Vec::from_iter(sent.lens.iter().map(|&len| len as i64));
        for (to, part) in to.iter().zip(sent.values.split_with_sizes(lens, 0)) {
            drop(to.send(("all_to_all", part.copy())));
        }
        let parts = from
            .iter()
            .zip(received.lens)
            .map(|(from, &len)| receive(from, "all_to_all", len, sent.values.kind()));
        deferred(received.values, Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0))
    }

    fn transfer(&self, peers: &Peers, values: &Tensor) -> Result<Pending> {
        assert!(values.dim() == 1 && values.is_contiguous());
        let gone = || Error::internal("transfer", "a peer has gone");
        match peers {
            Peers::Receiver(rank) => {
                self.links.0[*rank].send(values.copy()).map_err(|_| gone())?;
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
