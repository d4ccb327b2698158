//! The API as an agent sees it in training: each episode has an address, and its calls are recorded.

use std::collections::HashMap;
use std::mem::take;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use ferl_base::Result;
use ferl_media::Lease;
use ferl_protocol::{Finish, Token};
use ferl_rollout::{ChatPrompt, Endpoint, Gateway, GatewayEvent, History, Listener};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Semaphore, watch};

use crate::choice::{Delta, FinishReason};
use crate::generation::{Backend, TokenStream};
use crate::images::ImagePolicy;
use crate::message::Message;
use crate::openai::{CompletionRequest, random};
use crate::routes::FindBackend;
use crate::server::HttpThread;
use crate::{Access, ServedModel, Server};

/// A server on loopback. An episode's address cannot be guessed, so it needs no key.
pub struct AgentGateway {
    address: SocketAddr,
    episodes: Episodes,
    _http: HttpThread,
}

/// The open episodes, by the first segment of their paths.
type Episodes = Arc<Mutex<HashMap<String, Episode>>>;

#[derive(Clone)]
struct Episode {
    history: Arc<Mutex<History>>,
    row_media: Arc<[Lease]>,
    calls: UnboundedSender<GatewayEvent>,
    is_paused: watch::Receiver<bool>,
}

struct EpisodeUrl {
    key: String,
    base_url: String,
    episodes: Episodes,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AgentGateway {
    pub fn start(model: ServedModel) -> Result<Self> {
        let (server, episodes) = (Server::bind("127.0.0.1", 0)?, Episodes::default());
        let images = model.tokenizer.media().ok().map(ImagePolicy::for_agents).transpose()?;
        let access = Access { api_key: None, max_requests: Semaphore::MAX_PERMITS, images };
        let open = episodes.clone();
        let find: FindBackend = Box::new(move |path| {
            let path = path.strip_prefix('/')?;
            let (key, rest) = path.split_at(path.find('/')?);
            Some((Arc::new(lock(&open).get(key)?.clone()), rest))
        });
        Ok(Self { address: server.address(), episodes, _http: server.listen(model, access, find)? })
    }
}

impl Gateway for AgentGateway {
    fn open(
        &self,
        history: Arc<Mutex<History>>,
        row_media: Arc<[Lease]>,
        calls: UnboundedSender<GatewayEvent>,
        is_paused: watch::Receiver<bool>,
    ) -> Box<dyn Endpoint> {
        let key = format!("{:016x}{:016x}", random(), random());
        lock(&self.episodes).insert(key.clone(), Episode { history, row_media, calls, is_paused });
        let base_url = format!("http://{}/{key}/v1", self.address);
        Box::new(EpisodeUrl { key, base_url, episodes: self.episodes.clone() })
    }
}

impl Endpoint for EpisodeUrl {
    fn base_url(&self) -> &str {
        &self.base_url
    }
}

impl Drop for EpisodeUrl {
    fn drop(&mut self) {
        lock(&self.episodes).remove(&self.key);
    }
}

impl Backend for Episode {
    fn history(&self) -> Option<&Mutex<History>> {
        Some(&self.history)
    }

    fn row_media(&self) -> Arc<[Lease]> {
        self.row_media.clone()
    }

    fn is_paused(&self) -> bool {
        *self.is_paused.borrow()
    }

    fn submit(&self, request: &CompletionRequest, first_id: u64) -> Box<dyn TokenStream> {
        let (sender, tokens) = unbounded_channel();
        for choice in 0..request.choices() {
            let prompt = &request.prompts[choice / request.samples];
            // A failed send means that the client has left, or that the episode has ended.
            let send = {
                let sender = sender.clone();
                move |token| drop(sender.send((choice, token)))
            };
            let on_token = Box::new({
                let send = send.clone();
                move |token| send(Some(token))
            });
            let alternatives = request.options.log_probs.unwrap_or(0);
            let _ = self.calls.send(GatewayEvent::Begin {
                id: first_id + choice as u64,
                prompt: prompt.ids.clone(),
                media: request.media.clone(),
                max_tokens: prompt.params.max_tokens,
                listener: Listener { alternatives, on_token },
                decline: Box::new(move || send(None)),
            });
        }
        Box::new(Recording {
            episode: self.clone(),
            first_id,
            chat_prompt: request.chat_prompt.clone(),
            is_streamed: request.streams,
            tokens,
            choices: (0..request.choices()).map(|_| Some(Output::default())).collect(),
        })
    }
}

/// One request of an episode.
struct Recording {
    episode: Episode,
    first_id: u64,
    chat_prompt: Option<ChatPrompt>,
    is_streamed: bool,
    tokens: UnboundedReceiver<(usize, Option<Token>)>,
    /// What each choice holds so far. One that has ended is `None`.
    choices: Vec<Option<Output>>,
}

#[derive(Default)]
struct Output {
    tokens: Vec<Token>,
    message: Message,
}

impl Recording {
    fn end(&self, choice: usize, used_tokens: Vec<Token>) {
        let id = self.first_id + choice as u64;
        let _ = self.episode.calls.send(GatewayEvent::End { id, used_tokens });
    }
}

impl TokenStream for Recording {
    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<(usize, Option<Token>)>> {
        self.tokens.poll_recv(context)
    }

    fn record(&mut self, choice: usize, token: Token, delta: &Delta) {
        let output = self.choices[choice].as_mut().expect("a choice that has not ended");
        // The agent is not shown a stop string, so its next prompt cannot go on from these tokens.
        let has_hidden_text = delta.finish_reason == Some(FinishReason::Stop)
            && token.finish != Some(Finish::StopToken);
        output.tokens.push(token);
        output.message.append(&delta.message);
        let Some(Output { tokens, message }) =
            self.choices[choice].take_if(|_| delta.finish_reason.is_some())
        else {
            return;
        };
        if let Some(chat_prompt) = self.chat_prompt.clone().filter(|_| !has_hidden_text) {
            let calls = Value::from_iter(message.calls.iter().map(
                |(_, call)| json!({"function": {"name": call.name, "arguments": call.arguments}}),
            ));
            let reply =
                json!({"role": "assistant", "content": message.content, "tool_calls": calls});
            let ids = Vec::from_iter(tokens.iter().map(|token| token.id));
            lock(&self.episode.history).record_reply(chat_prompt, &ids, reply);
        }
        self.end(choice, tokens);
    }
}

impl Drop for Recording {
    /// A client that leaves has read a part of a stream, but nothing of a whole reply.
    fn drop(&mut self) {
        for (choice, output) in take(&mut self.choices).into_iter().enumerate() {
            if let Some(output) = output {
                self.end(choice, if self.is_streamed { output.tokens } else { Vec::new() });
            }
        }
    }
}
