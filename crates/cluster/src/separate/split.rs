//! One transport to all workers, as a transport to each side.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use ferl_base::{Error, Result};
use ferl_protocol::{Answer, Request, Transport};

/// The transport to one side, whose ranks count from 0.
pub struct Half {
    shared: Rc<RefCell<Shared>>,
    side: usize,
}

struct Shared {
    transport: Box<dyn Transport>,
    /// The world rank of each side's first worker.
    first_ranks: [usize; 2],
    /// For each side, the answers that it has not taken yet.
    answers: [VecDeque<Answer>; 2],
    /// The transport's error, which is a loss to both sides, whichever of them it reached.
    loss: Option<Error>,
}

/// The transports to the first `count` ranks, and to the rest.
pub fn split(transport: Box<dyn Transport>, count: usize) -> [Half; 2] {
    let shared =
        Shared { transport, first_ranks: [0, count], answers: Default::default(), loss: None };
    let shared = Rc::new(RefCell::new(shared));
    [0, 1].map(|side| Half { shared: shared.clone(), side })
}

impl Shared {
    fn unless_lost<T>(&mut self, work: impl FnOnce(&mut dyn Transport) -> Result<T>) -> Result<T> {
        self.loss.clone().map_or(Ok(()), Err)?;
        work(self.transport.as_mut()).inspect_err(|error| self.loss = Some(error.clone()))
    }
}

impl Transport for Half {
    fn send(&mut self, ranks: Range<usize>, request: &Request) -> Result<()> {
        let mut shared = self.shared.borrow_mut();
        let first = shared.first_ranks[self.side];
        shared.unless_lost(|all| all.send(first + ranks.start..first + ranks.end, request))
    }

    /// An answer to the other side ends the wait, so that the driver can attend to it.
    fn receive(&mut self, mut wait: Duration) -> Result<Option<Answer>> {
        let shared = &mut *self.shared.borrow_mut();
        while shared.answers[self.side].is_empty()
            && let Some(Answer { rank, reply }) = shared.unless_lost(|all| all.receive(wait))?
        {
            let side = usize::from(rank >= shared.first_ranks[1]);
            shared.answers[side].push_back(Answer { rank: rank - shared.first_ranks[side], reply });
            wait = Duration::ZERO;
        }
        Ok(shared.answers[self.side].pop_front())
    }
}
