//! All the choices of one request, while they are sampled.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use ferl_media::Lease;
use ferl_protocol::Token;
use ferl_rollout::History;
use tokio::sync::OwnedSemaphorePermit;

use crate::ServedModel;
use crate::choice::{Choice, Delta, FinishReason};
use crate::openai::{ApiError, CompletionRequest};

/// What samples the tokens: the engine of `ferl serve`, or an episode in training.
pub trait Backend: Send + Sync {
    /// An episode's earlier turns. The engine has none.
    fn history(&self) -> Option<&Mutex<History>> {
        None
    }

    /// The images and videos of an episode's row.
    fn row_media(&self) -> Arc<[Lease]> {
        Arc::default()
    }

    /// Whether sampling is paused for an update.
    fn is_paused(&self) -> bool {
        false
    }

    /// The ids from `first_id` on, one for each choice, are the request's own.
    fn submit(&self, request: &CompletionRequest, first_id: u64) -> Box<dyn TokenStream>;
}

/// The tokens of one request. Dropping it aborts the request.
pub trait TokenStream: Send {
    /// A choice's index and its next token, if it gets any. `None` once the backend has stopped.
    fn poll_next(&mut self, context: &mut Context) -> Poll<Option<(usize, Option<Token>)>>;
    /// Learns what a token added to its choice. Tokens of a finished choice may still arrive.
    fn record(&mut self, choice: usize, token: Token, delta: &Delta);
}

pub struct Generation {
    model: Arc<ServedModel>,
    tokens: Box<dyn TokenStream>,
    /// The choices of each prompt in turn. A finished one is `None`.
    choices: Vec<Option<Choice>>,
    /// The tokens sampled so far, with the one that ended each choice.
    pub completion_tokens: usize,
    /// The request's share of `--max-requests`.
    _permit: Arc<OwnedSemaphorePermit>,
}

impl Generation {
    pub fn new(
        request: &CompletionRequest,
        tokens: Box<dyn TokenStream>,
        model: Arc<ServedModel>,
        _permit: Arc<OwnedSemaphorePermit>,
    ) -> Self {
        let choices = (0..request.choices()).map(|_| Some(Choice::new(&request.options))).collect();
        Self { model, tokens, choices, completion_tokens: 0, _permit }
    }

    /// A choice's index and what has been added to it, or `None` once all are finished.
    pub async fn next(&mut self) -> Result<Option<(usize, Delta)>, ApiError> {
        while self.choices.iter().any(Option::is_some) {
            let next = poll_fn(|context| self.tokens.poll_next(context)).await;
            let (index, token) = next.ok_or_else(ApiError::stopping)?;
            let Some(choice) = &mut self.choices[index] else {
                continue;
            };
            let mut delta = Delta { finish_reason: Some(FinishReason::Length), ..Delta::default() };
            if let Some(token) = token {
                self.completion_tokens += 1;
                delta = choice.push(&token, &self.model.tokenizer).map_err(ApiError::internal)?;
                self.tokens.record(index, token, &delta);
            }
            if delta.finish_reason.is_some() {
                self.choices[index] = None;
            }
            if !delta.is_empty() {
                return Ok(Some((index, delta)));
            }
        }
        Ok(None)
    }
}
