//! Moves parameters from the workers of one mesh to those of another, a bucket of the spec at a time.
//!
//! A sender and a receiver both work out which values their tensors have in common, and cut those
//! into the same messages. So only values are sent, and a receiver gets each of its own once.

use ferl_protocol::{Axis, Mesh, ParamKind, ParamSpec, Rank};
use tch::{Kind, Tensor};

use crate::param::{Param, TensorOptions};
use crate::process_groups::{Peers, ProcessGroups};

/// A parameter with this worker's whole local tensor of it.
pub(crate) type Local<'a> = (&'a Param, Tensor);

/// The mesh of the workers that send, and that of the workers that receive.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub from: Mesh,
    pub to: Mesh,
    /// Whether the receivers follow the senders in the world. If not, they are the same workers.
    pub is_separate: bool,
}

impl Route {
    /// The sender that a receiver turns to for whatever several have. On shared devices that is the
    /// worker itself. Separate replicas are dealt out among the peers.
    fn home(self, receiver: Rank) -> Rank {
        let peer = receiver.index(Axis::Peer) % self.from.peers();
        let slice = receiver.index(Axis::Tensor) * self.from.tensor / self.to.tensor;
        let global =
            if self.is_separate { peer * self.from.tensor + slice } else { receiver.global };
        Rank { mesh: self.from, global }
    }

    /// The links of the worker with this world rank.
    ///
    /// All workers take their links in one order, so the first unfinished link always has both ends
    /// waiting for it. Ranks with the same XOR pair off, so many links are busy at once.
    fn links(self, own: usize) -> Vec<Link> {
        let first_receiver = if self.is_separate { self.from.workers() } else { 0 };
        let mut links = Vec::new();
        for global in 0..self.to.workers() {
            let (receiver, to) = (Rank { mesh: self.to, global }, first_receiver + global);
            let home = self.home(receiver);
            // These have one copy of the model between them.
            for sender in home.members(Axis::Expert).flat_map(|peer| peer.members(Axis::Tensor)) {
                let peers = match (sender.global == own, to == own) {
                    (true, true) => None,
                    (true, false) => Some(Peers::Receiver(to)),
                    (false, true) => Some(Peers::Sender(sender.global)),
                    (false, false) => continue,
                };
                let order = (sender.global ^ to, sender.global);
                links.push((order, Link { sender, receiver, home, peers }));
            }
        }
        links.sort_by_key(|(order, _)| *order);
        links.into_iter().map(|(_, link)| link).collect()
    }
}

/// The way from one sender to one receiver.
struct Link {
    sender: Rank,
    receiver: Rank,
    home: Rank,
    /// The other end. `None` if this worker is both.
    peers: Option<Peers>,
}

impl Link {
    /// For each part of a parameter, whether the receiver takes it from this sender, of all that have
    /// the same values.
    fn carries(&self, spec: &ParamSpec) -> impl Iterator<Item = bool> {
        let [sender, home] = [self.sender, self.home];
        let is_peer = spec.experts.is_some() || sender.index(Axis::Peer) == home.index(Axis::Peer);
        spec.copies(home.mesh).map(move |copies| {
            is_peer && sender.index(Axis::Tensor) % copies == home.index(Axis::Tensor) % copies
        })
    }

    /// Views of what goes this way of the `locals`, at the end that is not `other`. Those at the
    /// two ends have the same shapes and order.
    fn views<'a>(&self, locals: impl Iterator<Item = &'a Local<'a>>, other: Rank) -> Vec<Tensor> {
        let carried = locals.filter(|(param, _)| self.carries(param.spec()).any(|it| it));
        let views = carried.flat_map(|(Param { partition, .. }, own)| {
            let parts = partition.common(own, other).into_iter();
            parts
                .zip(self.carries(&partition.spec))
                .filter_map(|(view, is_carried)| view.filter(|_| is_carried))
        });
        views.collect()
    }
}

/// One worker's part in moving a model. Running it allocates nothing.
pub(crate) struct Exchange {
    process_groups: ProcessGroups,
    links: Vec<Link>,
    /// The dtype in which weights travel. Buffers stay in f32.
    kind: Kind,
    /// The memory of one message, as f32.
    staging: Tensor,
    /// The most bytes in a message, which both ends must agree on.
    limit: usize,
}

impl Exchange {
    /// `buckets` has the parameters that move of each bucket, in every mesh that this worker is in.
    pub fn new<'a>(
        route: Route,
        (process_groups, world_rank): (&ProcessGroups, usize),
        buckets: impl Iterator<Item = Vec<&'a Param>>,
        limit: u64,
        TensorOptions { kind, device }: TensorOptions,
    ) -> Self {
        let word = Kind::Float.elt_size_in_bytes();
        let bytes =
            |param: &Param| param.partition.numel() * wire_kind(param, kind).elt_size_in_bytes();
        let largest =
            buckets.map(|params| params.into_iter().map(bytes).sum::<usize>()).max().unwrap_or(0);
        let limit = (limit as usize).max(word);
        let words = limit.min(largest).div_ceil(word);
        Self {
            process_groups: process_groups.clone(),
            links: route.links(world_rank),
            kind,
            staging: ferl_tensor::empty([words as i64], (Kind::Float, device)),
            limit,
        }
    }

    /// Fills the tensors `received` from the senders' `sent`. All workers of both meshes must call
    /// this for the same parameters. A worker that is in only one leaves the other list empty.
    pub fn run(&self, sent: &[Local], received: &[Local]) {
        let mut kinds = vec![self.kind, Kind::Float];
        kinds.dedup();
        for link in &self.links {
            for &kind in &kinds {
                let is_of_kind = |(param, _): &&Local| wire_kind(param, self.kind) == kind;
                let sources = || link.views(sent.iter().filter(is_of_kind), link.receiver);
                let targets = || link.views(received.iter().filter(is_of_kind), link.sender);
                match link.peers {
                    None => targets().iter_mut().zip(sources()).for_each(|(to, it)| to.copy_(&it)),
                    Some(peers @ Peers::Receiver(_)) => self.transfer(peers, sources(), kind),
                    Some(peers @ Peers::Sender(_)) => self.transfer(peers, targets(), kind),
                }
            }
        }
    }

    fn transfer(&self, peers: Peers, views: Vec<Tensor>, kind: Kind) {
        for views in pack(views, self.limit / kind.elt_size_in_bytes()) {
            let lens = Vec::from_iter(views.iter().map(|view| view.numel() as i64));
            let message = self.staging.view_dtype(kind).narrow(0, 0, lens.iter().sum());
            let slots = message.split_with_sizes(lens, 0).into_iter().zip(views);
            let slots = slots.map(|(slot, view)| (slot.view_as(&view), view));
            match peers {
                Peers::Receiver(_) => {
                    slots.for_each(|(mut slot, view)| slot.copy_(&view));
                    self.process_groups.transfer(&peers, &message);
                }
                Peers::Sender(_) => {
                    self.process_groups.transfer(&peers, &message);
                    slots.for_each(|(slot, mut view)| view.copy_(&slot));
                }
            }
        }
    }
}

fn wire_kind(param: &Param, kind: Kind) -> Kind {
    if param.spec().kind == ParamKind::Buffer { Kind::Float } else { kind }
}

/// The views in their order, in messages of at most `capacity` values.
fn pack(views: Vec<Tensor>, capacity: usize) -> Vec<Vec<Tensor>> {
    let (mut messages, mut room) = (Vec::<Vec<Tensor>>::new(), 0);
    for piece in views.into_iter().flat_map(|view| cut(view, capacity)) {
        if piece.numel() > room {
            messages.push(Vec::new());
            room = capacity;
        }
        room -= piece.numel();
        messages.last_mut().expect("a message with room").push(piece);
    }
    messages
}

/// A view that is not empty, as views of at most `capacity` values.
fn cut(view: Tensor, capacity: usize) -> Vec<Tensor> {
    match capacity / (view.numel() / view.size()[0] as usize) {
        0 => view.unbind(0).into_iter().flat_map(|slice| cut(slice, capacity)).collect(),
        slices => view.split(slices.min(view.numel()) as i64, 0),
    }
}
