//! An existing agent, which calls the policy over HTTP while its tokens are recorded.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use ferl_data::{Prompt, Speakers};
use ferl_media::Lease;
use ferl_plugins::Failure;
use ferl_protocol::Token;
use futures_util::future::{Either, select};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::{Agents, Scoring, invalid};
use crate::episode::{Counter, Episode, History, Listener, Turn};
use crate::hosts::HostClient;

/// Serves OpenAI's API to each episode at an address of its own.
pub trait Gateway {
    /// `media` are the items of the episode's row, and `is_paused` is whether sampling is.
    fn open(
        &self,
        history: Arc<Mutex<History>>,
        media: Arc<[Lease]>,
        events: UnboundedSender<GatewayEvent>,
        is_paused: watch::Receiver<bool>,
    ) -> Box<dyn Endpoint>;
}

/// One episode's address. Dropping it closes the address.
pub trait Endpoint {
    fn base_url(&self) -> &str;
}

/// What a gateway tells an episode about one choice of a request. `id` is the gateway's.
pub enum GatewayEvent {
    Begin {
        id: u64,
        prompt: Arc<[u32]>,
        /// The items in `prompt`.
        media: Arc<[Lease]>,
        max_tokens: usize,
        listener: Listener,
        /// Called in place of the listener, if the episode has no turns or tokens left.
        decline: Box<dyn FnOnce() + Send>,
    },
    /// With the tokens that made up the choice, which a stop string may have ended early.
    End { id: u64, used_tokens: Vec<Token> },
}

pub(super) async fn run(
    agents: &Agents,
    episode: &Episode<'_>,
    prompt: &Prompt,
    client: &HostClient,
) -> Result<Scoring, Failure> {
    let gateway =
        agents.gateway.as_ref().ok_or_else(|| invalid("there is no server for agents"))?;
    let history = Arc::new(Mutex::new(agents.history(episode, Speakers::Client)));
    let (sender, mut events) = unbounded_channel();
    let (media, is_paused) = (prompt.media.as_slice().into(), agents.hosts.is_paused.subscribe());
    let endpoint = gateway.open(history.clone(), media, sender, is_paused);
    let mut agent = pin!(client.run_function(&prompt.agent, endpoint.base_url()));
    let mut turns = HashMap::new();
    // Events come first, and each is sent before its reply, so none is missed when the agent returns.
    let outcome = loop {
        match select(pin!(events.recv()), &mut agent).await {
            Either::Left((Some(event), _)) => handle(event, agents, episode, &mut turns)?,
            Either::Left((None, _)) => return Err(invalid("the server for agents has ended")),
            Either::Right((outcome, _)) => break outcome,
        }
    };
    while let Ok(event) = events.try_recv() {
        handle(event, agents, episode, &mut turns)?;
    }
    let is_rewritten = history.lock().is_ok_and(|history| history.is_rewritten());
    episode.stats().add(Counter::RewrittenHistory, is_rewritten.into());
    outcome.map(Scoring::Given)
}

fn handle<'queue>(
    event: GatewayEvent,
    agents: &Agents,
    episode: &Episode<'queue>,
    turns: &mut HashMap<u64, Turn<'queue>>,
) -> Result<(), Failure> {
    match event {
        GatewayEvent::Begin {
            id,
            prompt,
            media: _leased_until_begun,
            max_tokens,
            listener,
            decline,
        } => {
            let budget = agents.token_budget(episode, &prompt)?;
            let Some(budget) = budget.filter(|_| !agents.is_out_of_turns(episode)) else {
                decline();
                return Ok(());
            };
            let params = agents.turn_params(episode, max_tokens.min(budget));
            turns.insert(id, episode.begin(prompt, params, Some(listener)));
        }
        GatewayEvent::End { id, used_tokens } => {
            if let Some(turn) = turns.remove(&id) {
                episode.finish_at(turn, &used_tokens);
            }
        }
    }
    Ok(())
}
