//! Responses that got no reward: what they score, and how they are counted.

use std::collections::BTreeMap;

use ferl_plugins::{Failure, FailureKind};
use ferl_reward::Reward;
use serde_json::{Map, Value};

/// The field whose value is a response's answer, by which validation takes majority votes.
pub const VOTE: &str = "pred";

/// What a failed response scores among some rewards: the lowest of each number, and at most 0.
#[derive(Debug, Clone, Default)]
pub struct Floor {
    value: f64,
    fields: BTreeMap<String, f64>,
    has_votes: bool,
}

impl Floor {
    pub fn lower_to(&mut self, reward: &Reward) {
        self.value = self.value.min(reward.value);
        self.has_votes |= reward.fields.contains_key(VOTE);
        for (name, value) in reward.numbers().filter(|(name, _)| *name != VOTE) {
            let lowest = self.fields.entry(name.to_owned()).or_default();
            *lowest = lowest.min(value);
        }
    }

    /// The floor as a reward. Its vote is null, which stands for no answer.
    pub fn reward(&self) -> Reward {
        let numbers = self.fields.iter().map(|(name, &value)| (name.clone(), value.into()));
        let vote = self.has_votes.then(|| (VOTE.to_owned(), Value::Null));
        Reward { value: self.value, fields: Map::from_iter(numbers.chain(vote)) }
    }
}

impl<'a> FromIterator<&'a Reward> for Floor {
    fn from_iter<I: IntoIterator<Item = &'a Reward>>(rewards: I) -> Self {
        let mut floor = Self::default();
        rewards.into_iter().for_each(|reward| floor.lower_to(reward));
        floor
    }
}

/// The responses of a collection that got no reward, by cause.
#[derive(Default)]
pub struct Failures {
    /// In the order in which they were first seen.
    causes: Vec<Cause>,
}

/// The responses that failed in one way, and were treated alike.
pub struct Cause {
    pub count: usize,
    pub is_left_out: bool,
    /// The file and row of the first such response's prompt.
    pub location: String,
    pub first: Failure,
}

impl Failures {
    pub(crate) fn add(&mut self, location: &str, failure: &Failure, is_left_out: bool) {
        let is_alike = |cause: &&mut Cause| {
            (cause.first.kind, cause.is_left_out) == (failure.kind, is_left_out)
        };
        match self.causes.iter_mut().find(is_alike) {
            Some(cause) => cause.count += 1,
            None => {
                let (location, first) = (location.to_owned(), failure.clone());
                self.causes.push(Cause { count: 1, is_left_out, location, first });
            }
        }
    }

    pub fn causes(&self) -> &[Cause] {
        &self.causes
    }

    pub fn total(&self) -> usize {
        self.count(|_| true)
    }

    pub fn left_out(&self) -> usize {
        self.count(|cause| cause.is_left_out)
    }

    pub fn timeouts(&self) -> usize {
        self.count(|cause| cause.first.kind == FailureKind::Timeout)
    }

    fn count(&self, is_counted: impl Fn(&Cause) -> bool) -> usize {
        self.causes.iter().filter(|cause| is_counted(cause)).map(|cause| cause.count).sum()
    }
}
