//! The channel between the connections and the thread that owns the sampler. Only tokens cross it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll};
use std::time::Duration;

use ferl_base::{Error, Purpose, Result, Stream};
use ferl_media::Lease;
use ferl_protocol::{Generate, Report, StreamingSampler, Token};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::choice::Delta;
use crate::generation::{Backend, TokenStream};
use crate::openai::CompletionRequest;

/// How long an idle engine goes without asking whether it should stop.
const IDLE_WAIT: Duration = Duration::from_millis(50);

enum Command {
    Start(Vec<Generate>, Reader),
    AbortSample { request: u64, sample: usize },
    End(Vec<u64>),
}

/// What the engine keeps of an open request.
#[derive(Clone)]
struct Reader {
    tokens: UnboundedSender<Token>,
    /// The images in its prompt, which the sampler may need even after its client has left.
    _media: Arc<[Lease]>,
}

pub fn channel() -> (Arc<dyn Backend>, Engine) {
    let (sender, commands) = mpsc::channel();
    (Arc::new(EngineClient(sender)), Engine(commands))
}

struct EngineClient(mpsc::Sender<Command>);

impl Backend for EngineClient {
    fn submit(&self, request: &CompletionRequest, first_id: u64) -> Box<dyn TokenStream> {
        let random = Stream::new(request.seed, Purpose::Sampling);
        let mut streams = (0..).map(|choice| random.child(choice));
        let requests = (first_id..).zip(&request.prompts).map(|(id, prompt)| Generate {
            id,
            prompt: prompt.ids.clone(),
            params: prompt.params.clone(),
            streams: streams.by_ref().take(request.samples).collect(),
            report: Report::Tokens { alternatives: request.options.log_probs.unwrap_or(0) },
            keep: false,
            continues: None,
        });
        let (sender, tokens) = unbounded_channel();
        let ids = first_id..first_id + request.prompts.len() as u64;
        let submitted =
            Submitted { commands: self.0.clone(), ids, samples: request.samples, tokens };
        let reader = Reader { tokens: sender, _media: request.media.clone() };
        submitted.send(Command::Start(requests.collect(), reader));
        Box::new(submitted)
    }
}

/// One request in the sampler for each prompt. Dropping it aborts whatever is left of them.
struct Submitted {
    commands: mpsc::Sender<Command>,
    ids: Range<u64>,
    samples: usize,
    tokens: UnboundedReceiver<Token>,
}

impl Submitted {
    fn send(&self, command: Command) {
        // If the engine has stopped, `poll_next` says so.
        let _ = self.commands.send(command);
    }
}

impl TokenStream for Submitted {
    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<(usize, Option<Token>)>> {
        let choice =
            |token: &Token| (token.request - self.ids.start) as usize * self.samples + token.sample;
        self.tokens.poll_recv(context).map(|token| token.map(|token| (choice(&token), Some(token))))
    }

    fn record(&mut self, _: usize, token: Token, delta: &Delta) {
        if delta.finish_reason.is_some() && token.finish.is_none() {
            self.send(Command::AbortSample { request: token.request, sample: token.sample });
        }
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        self.send(Command::End(self.ids.clone().collect()));
    }
}

pub struct Engine(mpsc::Receiver<Command>);

type Readers = HashMap<u64, Reader>;

impl Engine {
    pub fn run(
        self,
        sampler: &mut (impl StreamingSampler + ?Sized),
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        let mut readers = Readers::new();
        let mut is_busy = false;
        while !should_stop() {
            let wait = if is_busy { Duration::ZERO } else { IDLE_WAIT };
            let first = match self.0.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("server", "its HTTP thread has ended"));
                }
                received => received.ok(),
            };
            for command in first.into_iter().chain(self.0.try_iter()) {
                apply(command, sampler, &mut readers)?;
            }
            sampler.poll()?;
            let drawn = sampler.drawn()?;
            for token in drawn.tokens {
                // A reader that has gone has also sent `End`.
                let _ = readers.get(&token.request).map(|reader| reader.tokens.send(token));
            }
            is_busy = drawn.has_more;
        }
        Ok(())
    }
}

fn apply(
    command: Command,
    sampler: &mut (impl StreamingSampler + ?Sized),
    readers: &mut Readers,
) -> Result<()> {
    match command {
        Command::Start(requests, reader) => {
            readers.extend(requests.iter().map(|request| (request.id, reader.clone())));
            sampler.generate(requests)
        }
        Command::AbortSample { request, sample } => sampler.abort_sample(request, sample),
        Command::End(requests) => {
            readers.retain(|request, _| !requests.contains(request));
            sampler.abort(requests)
        }
    }
}
