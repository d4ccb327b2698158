//! An existing agent, which calls the policy over HTTP while its tokens are recorded.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use ferl_agent::Remote;
use ferl_data::Speakers;
use ferl_protocol::{SamplingParams, Token};
use ferl_reward::Failure;
use futures_util::future::{Either, select};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Agents, Verdict, invalid};
use crate::episode::{Episode, Event, History, Listener, Turn};

/// Serves OpenAI's API to each episode at an address of its own.
pub trait Gateway {
    fn open(&self, history: Arc<Mutex<History>>, calls: UnboundedSender<Call>) -> Box<dyn Door>;
}

/// Dropping it closes the address.
pub trait Door {
    fn base_url(&self) -> &str;
}

/// What a gateway tells an episode about one choice of a request. `id` is the gateway's.
pub enum Call {
    Begin {
        id: u64,
        prompt: Arc<[u32]>,
        max_tokens: usize,
        listener: Listener,
        /// Called in place of the listener, if the episode has no turns or tokens left.
        decline: Box<dyn FnOnce() + Send>,
    },
    /// With the tokens that made up the choice, which a stop string may have ended early.
    End { id: u64, heard: Vec<Token> },
}

pub(super) async fn play(
    agents: &Agents,
    episode: &Episode<'_>,
    name: &str,
    remote: &Remote,
) -> Result<Verdict, Failure> {
    let gateway =
        agents.gateway.as_ref().ok_or_else(|| invalid("there is no server for agents"))?;
    let history = Arc::new(Mutex::new(agents.history(episode, Speakers::Client)));
    let (sender, mut calls) = unbounded_channel();
    let door = gateway.open(history.clone(), sender);
    let mut agent = pin!(remote.run_function(name, door.base_url()));
    let mut turns = HashMap::new();
    // Calls come first, and each is sent before its reply, so none is missed when the agent returns.
    let outcome = loop {
        match select(pin!(calls.recv()), &mut agent).await {
            Either::Left((Some(call), _)) => take(call, agents, episode, &mut turns)?,
            Either::Left((None, _)) => return Err(invalid("the server for agents has ended")),
            Either::Right((outcome, _)) => break outcome,
        }
    };
    while let Ok(call) = calls.try_recv() {
        take(call, agents, episode, &mut turns)?;
    }
    let is_rewritten = history.lock().is_ok_and(|history| history.is_rewritten());
    episode.conduct().add(Event::RewrittenHistory, is_rewritten.into());
    outcome.map(Verdict::Given)
}

fn take<'desk>(
    call: Call,
    agents: &Agents,
    episode: &Episode<'desk>,
    turns: &mut HashMap<u64, Turn<'desk>>,
) -> Result<(), Failure> {
    match call {
        Call::Begin { id, prompt, max_tokens, listener, decline } => {
            let room = agents.room(episode, &prompt)?.filter(|_| !agents.is_out_of_turns(episode));
            let Some(room) = room else {
                decline();
                return Ok(());
            };
            // The learner's log-probs are right only for the run's own way of sampling.
            let params =
                SamplingParams { max_tokens: max_tokens.min(room), ..episode.params.clone() };
            turns.insert(id, episode.begin(prompt, params, Some(listener)));
        }
        Call::End { id, heard } => {
            if let Some(turn) = turns.remove(&id) {
                episode.finish_at(turn, &heard);
            }
        }
    }
    Ok(())
}
