//! Which prompts may start, and which finished groups a step may take. It knows nothing of episodes.
//!
//! A draw is known by its number in the run's order of prompts. When it starts it gets a deadline:
//! the last step at which its first token is within the bound on staleness. The backlog keeps one
//! invariant, so that no group is ever dropped for its age: for each deadline, the groups that are
//! due by then fit into the steps that are left until then.

use std::collections::{BTreeMap, BTreeSet};

/// The draws that steps have used up: all before `first`, and some later ones.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Position {
    pub first: u64,
    pub consumed: BTreeSet<u64>,
}

/// What a step asks of the backlog.
#[derive(Debug, Clone, Copy, Default)]
pub struct Quota {
    /// The number of groups in a batch.
    pub groups: usize,
    /// The number of the step that will train on them.
    pub step: u64,
    /// The version of the weights that the samplers have.
    pub version: u64,
    /// The most that `step - 1` may exceed a token's version by.
    pub max_staleness: u64,
    /// How many groups may be started for later steps, where the bound allows.
    pub ahead: usize,
    /// Prompts to keep running for each group that is missing, at least 1. Any surplus is abandoned
    /// and drawn again, so more than 1 is only for a `max_staleness` of 0.
    pub oversampling: f64,
    /// The step ends with a short batch once it has used this many prompts.
    pub max_prompts: usize,
}

impl Quota {
    /// A batch that is sampled and taken in prompt order, with no filter and nothing left over.
    pub fn exactly(groups: usize) -> Self {
        Self { groups, step: 1, oversampling: 1.0, max_prompts: groups, ..Self::default() }
    }

    fn deadline(&self, version: u64) -> u64 {
        (version + 1).saturating_add(self.max_staleness)
    }

    /// How many groups the steps after this one can take, up to `deadline`.
    fn room_until(&self, deadline: u64) -> usize {
        (deadline.saturating_sub(self.step) as usize).saturating_mul(self.groups)
    }
}

/// The draws that have started, and that no step has used up. `T` is a finished group.
pub(super) struct Backlog<T> {
    pub quota: Quota,
    position: Position,
    /// The draw after the last that has started.
    next: u64,
    /// Neither deadlines nor epochs ever fall from one entry to the next.
    entries: BTreeMap<u64, Entry<T>>,
    running: usize,
    /// The entries that are finished, and that the filter keeps.
    waiting: usize,
    /// The draws that this step has taken, until it commits to them.
    taken: Vec<u64>,
    /// How many draws this step has taken, and how many of those the filter keeps.
    used: usize,
    kept: usize,
    /// The draw after the latest that this step has taken.
    reached: u64,
}

struct Entry<T> {
    /// The version that the samplers had when it was admitted.
    version: u64,
    deadline: u64,
    epoch: usize,
    /// `None` while it runs.
    group: Option<T>,
    is_dropped: bool,
}

impl<T> Backlog<T> {
    pub fn new(position: Position) -> Self {
        Self {
            quota: Quota::default(),
            next: position.first,
            position,
            entries: BTreeMap::new(),
            running: 0,
            waiting: 0,
            taken: Vec::new(),
            used: 0,
            kept: 0,
            reached: 0,
        }
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    pub fn begin_step(&mut self, quota: Quota) {
        (self.quota, self.used, self.kept, self.reached) = (quota, 0, 0, 0);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn oldest_version(&self) -> Option<u64> {
        self.entries.values().next().map(|entry| entry.version)
    }

    pub fn running(&self) -> usize {
        self.running
    }

    /// The finished groups that no step has taken.
    pub fn finished(&self) -> impl Iterator<Item = &T> {
        self.entries.values().filter_map(|entry| entry.group.as_ref())
    }

    pub fn finished_count(&self) -> usize {
        self.entries.len() - self.running
    }

    /// The finished groups that the filter keeps, whether this step has taken them or they wait.
    pub fn usable(&self) -> usize {
        self.kept + self.waiting
    }

    /// The draws to start now, so that at most `max_running` run.
    pub fn admissible(&self, max_running: usize) -> Vec<u64> {
        let quota = &self.quota;
        let ahead = quota.ahead.min(quota.room_until(quota.deadline(quota.version)));
        let missing = quota.groups.saturating_add(ahead).saturating_sub(self.usable());
        let wanted = (missing as f64 * quota.oversampling).ceil() as usize;
        let allowed =
            quota.max_prompts.saturating_add(ahead).saturating_sub(self.used + self.entries.len());
        let count = wanted.min(max_running).saturating_sub(self.running).min(allowed);
        let Position { first, consumed } = &self.position;
        (self.next.max(*first)..).filter(|draw| !consumed.contains(draw)).take(count).collect()
    }

    /// Starts the next admissible draw.
    pub fn admit(&mut self, draw: u64, epoch: usize) {
        let version = self.quota.version;
        let deadline = self.quota.deadline(version);
        self.entries
            .insert(draw, Entry { version, deadline, epoch, group: None, is_dropped: false });
        self.running += 1;
        self.next = draw + 1;
    }

    /// Lets the draw that was just admitted have tokens as old as `version`, as a group from a
    /// checkpoint has. False, with nothing changed, if it could then not be trained in time.
    pub fn backdate(&mut self, version: u64) -> bool {
        let (quota, deadline) = (self.quota, self.quota.deadline(version));
        let room = quota.groups.saturating_add(quota.room_until(deadline));
        let fits = deadline >= quota.step && self.usable() + self.running <= room;
        if fits {
            let later = self.entries.values_mut().rev().take_while(|it| it.deadline > deadline);
            later.for_each(|entry| entry.deadline = deadline);
        }
        fits
    }

    pub fn finish(&mut self, draw: u64, group: T, is_dropped: bool) {
        let entry = self.entries.get_mut(&draw).expect("a draw that was admitted");
        (entry.group, entry.is_dropped) = (Some(group), is_dropped);
        self.running -= 1;
        self.waiting += usize::from(!is_dropped);
    }

    /// How many groups are older than one that this step has taken. What finishes first is no fair
    /// sample, so these count wherever a step's groups are judged.
    pub fn overtaken(&self) -> usize {
        self.entries.range(..self.reached).count()
    }

    /// Whether the step has all the groups that it will get. It does not end short before it has
    /// seen the groups that it overtook, and has taken those that are due.
    pub fn is_complete(&self) -> bool {
        let leaves_room = || {
            let mut left = (1..).zip(self.entries.values().filter(|entry| !entry.is_dropped));
            left.all(|(count, entry)| count <= self.quota.room_until(entry.deadline))
        };
        self.kept == self.quota.groups
            || (self.used >= self.quota.max_prompts && self.overtaken() == 0 && leaves_room())
    }

    /// Takes the oldest finished group, unless the step is complete or must wait for an older one.
    ///
    /// A group may overtake running ones only if later steps have room for them all in time, and
    /// only within an epoch, so that an epoch's steps train on each of its prompts.
    pub fn take(&mut self) -> Option<T> {
        if self.is_complete() {
            return None;
        }
        let epoch = self.entries.values().next()?.epoch;
        let may_be_reached = |(overtaken, (_, entry)): &(usize, (_, &Entry<T>))| {
            entry.epoch == epoch
                && (entry.group.is_some() || *overtaken < self.quota.room_until(entry.deadline))
        };
        let mut reached = self.entries.iter().enumerate().take_while(may_be_reached);
        let (_, (&draw, _)) = reached.find(|(_, (_, entry))| entry.group.is_some())?;
        let entry = self.entries.remove(&draw)?;
        self.taken.push(draw);
        self.reached = self.reached.max(draw + 1);
        self.used += 1;
        self.kept += usize::from(!entry.is_dropped);
        self.waiting -= usize::from(!entry.is_dropped);
        entry.group
    }

    /// Forgets what oversampling has left over, so that the next step draws it again. Returns
    /// whether there was any.
    pub fn abandon_surplus(&mut self) -> bool {
        let Some(&draw) = self.entries.keys().next().filter(|_| self.quota.max_staleness == 0)
        else {
            return false;
        };
        self.entries.clear();
        (self.next, self.running, self.waiting) = (draw, 0, 0);
        true
    }

    /// Counts the draws that were taken as used up. Until then, a checkpoint has them drawn again.
    pub fn commit(&mut self) {
        let Position { first, consumed } = &mut self.position;
        consumed.extend(self.taken.drain(..));
        while consumed.remove(first) {
            *first += 1;
        }
    }
}
