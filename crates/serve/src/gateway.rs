//! The API as an agent sees it in training: each episode has an address, and its calls are recorded.

use std::collections::HashMap;
use std::mem::take;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use ferl_base::Result;
use ferl_protocol::{Finish, Token};
use ferl_rollout::{Call, Door, Gateway, History, Listener, Question};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::answer::Generation;
use crate::choice::{Delta, Ending};
use crate::openai::{Order, random};
use crate::routes::Backend;
use crate::server::Listening;
use crate::{Access, Model, Server};

/// A server on loopback. An episode's address cannot be guessed, so it needs no key.
pub struct AgentGateway {
    address: SocketAddr,
    lines: Lines,
    _listening: Listening,
}

/// The way to each open episode, by the first part of its path.
#[derive(Clone, Default)]
pub struct Lines(Arc<Mutex<HashMap<String, Line>>>);

#[derive(Clone)]
pub struct Line {
    history: Arc<Mutex<History>>,
    calls: UnboundedSender<Call>,
}

struct OpenDoor {
    key: String,
    base_url: String,
    lines: Lines,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AgentGateway {
    pub fn start(model: Model) -> Result<Self> {
        let (server, lines) = (Server::bind("127.0.0.1", 0)?, Lines::default());
        let access = Access { api_key: None, max_requests: Semaphore::MAX_PERMITS };
        let routes = server.routes(model, access, Backend::Episodes(lines.clone()));
        Ok(Self { address: server.address(), lines, _listening: server.listen(routes)? })
    }
}

impl Gateway for AgentGateway {
    fn open(&self, history: Arc<Mutex<History>>, calls: UnboundedSender<Call>) -> Box<dyn Door> {
        let key = format!("{:016x}{:016x}", random(), random());
        lock(&self.lines.0).insert(key.clone(), Line { history, calls });
        let base_url = format!("http://{}/{key}/v1", self.address);
        Box::new(OpenDoor { key, base_url, lines: self.lines.clone() })
    }
}

impl Door for OpenDoor {
    fn base_url(&self) -> &str {
        &self.base_url
    }
}

impl Drop for OpenDoor {
    fn drop(&mut self) {
        lock(&self.lines.0).remove(&self.key);
    }
}

impl Lines {
    /// The episode that a path leads to, and the rest of the path.
    pub fn find<'a>(&self, path: &'a str) -> Option<(Line, &'a str)> {
        let path = path.strip_prefix('/')?;
        let (key, rest) = path.split_at(path.find('/')?);
        Some((lock(&self.0).get(key)?.clone(), rest))
    }
}

impl Line {
    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    /// The ids of the order's choices count up from `first_id`.
    pub fn start(self, order: &Order, first_id: u64) -> Box<dyn Generation> {
        let (sender, tokens) = unbounded_channel();
        for choice in 0..order.choices() {
            let prompt = &order.prompts[choice / order.samples];
            // A failed send means that the client has left, or that the episode has ended.
            let tell = {
                let sender = sender.clone();
                move |token| drop(sender.send((choice, token)))
            };
            let hear = Box::new({
                let tell = tell.clone();
                move |token| tell(Some(token))
            });
            let _ = self.calls.send(Call::Begin {
                id: first_id + choice as u64,
                prompt: prompt.ids.clone(),
                max_tokens: prompt.params.max_tokens,
                listener: Listener { alternatives: order.reading.log_probs.unwrap_or(0), hear },
                decline: Box::new(move || tell(None)),
            });
        }
        Box::new(Recording {
            line: self,
            first_id,
            question: order.question.clone(),
            is_streamed: order.streams,
            tokens,
            choices: (0..order.choices()).map(|_| Some(Said::default())).collect(),
        })
    }
}

/// One request of an episode.
struct Recording {
    line: Line,
    first_id: u64,
    question: Option<Question>,
    is_streamed: bool,
    tokens: UnboundedReceiver<(usize, Option<Token>)>,
    /// One that has ended is `None`.
    choices: Vec<Option<Said>>,
}

#[derive(Default)]
struct Said {
    tokens: Vec<Token>,
    content: String,
    calls: Vec<Value>,
}

impl Recording {
    fn end(&self, choice: usize, heard: Vec<Token>) {
        let _ = self.line.calls.send(Call::End { id: self.first_id + choice as u64, heard });
    }
}

impl Generation for Recording {
    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<(usize, Option<Token>)>> {
        self.tokens.poll_recv(context)
    }

    fn used(&mut self, choice: usize, token: Token, delta: &Delta) {
        let said = self.choices[choice].as_mut().expect("a choice that has not ended");
        // The agent is not shown a stop string, so its next prompt cannot go on from these tokens.
        let has_hidden_text =
            delta.ending == Some(Ending::Stop) && token.finish != Some(Finish::StopToken);
        said.tokens.push(token);
        said.content += &delta.content;
        said.calls.extend(delta.calls.iter().map(
            |(_, call)| json!({"function": {"name": call.name, "arguments": call.arguments}}),
        ));
        let Some(Said { tokens, content, calls }) =
            self.choices[choice].take_if(|_| delta.ending.is_some())
        else {
            return;
        };
        if let Some(question) = self.question.clone().filter(|_| !has_hidden_text) {
            let reply = json!({"role": "assistant", "content": content, "tool_calls": calls});
            let ids = Vec::from_iter(tokens.iter().map(|token| token.id));
            self.line.history().note(question, &ids, reply);
        }
        self.end(choice, tokens);
    }
}

impl Drop for Recording {
    /// A client that leaves has read a part of a stream, but nothing of a whole reply.
    fn drop(&mut self) {
        for (choice, said) in take(&mut self.choices).into_iter().enumerate() {
            if let Some(said) = said {
                self.end(choice, if self.is_streamed { said.tokens } else { Vec::new() });
            }
        }
    }
}
