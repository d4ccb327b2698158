//! Queues episodes' requests for the sampler, and routes its tokens and completions back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ferl_base::{Result, Stream};
use ferl_protocol::{Completion, Generate, Report, SamplingParams, StreamingSampler, Token};
use tokio::sync::oneshot;

/// No id is used twice, so a late answer to a cancelled request is never taken for another's.
static NEXT_REQUEST: AtomicU64 = AtomicU64::new(0);

/// A `Generate`'s id, and the index of one of its samples.
type SampleId = (u64, usize);

/// Receives each token of a response as it is sampled.
pub struct Listener {
    /// How many of the likeliest tokens to report with each, as OpenAI's `top_logprobs`.
    pub alternatives: usize,
    pub on_token: Box<dyn Fn(Token) + Send>,
}

/// One response to sample.
pub(crate) struct SampleRequest {
    /// Equal requests of one group are merged into one `Generate`, whose prompt is computed once.
    pub group: u64,
    pub prompt: Arc<[u32]>,
    pub params: SamplingParams,
    pub stream: Stream,
    /// Whether the sampler keeps the KV blocks, for a later turn.
    pub keep: bool,
    /// The earlier turn whose KV blocks this one takes over.
    pub continues: Option<SampleId>,
    pub listener: Option<Listener>,
}

#[derive(Default)]
pub(crate) struct RequestQueue(RefCell<QueueState>);

#[derive(Default)]
struct QueueState {
    /// Requests that the sampler has not been sent, each with its group.
    unsent: Vec<(u64, Generate)>,
    stopped: Vec<SampleId>,
    cancelled: Vec<u64>,
    /// The number of live handles of each `Generate` that the sampler runs or keeps.
    handles: HashMap<u64, usize>,
    awaited: HashMap<SampleId, oneshot::Sender<Completion>>,
    listeners: HashMap<u64, Listener>,
}

/// A pending or kept response. Dropping the last handle of a `Generate` aborts that request.
pub(crate) struct RequestHandle<'a> {
    queue: &'a RequestQueue,
    pub id: SampleId,
    pub completion: oneshot::Receiver<Completion>,
}

impl RequestQueue {
    pub fn submit(&self, sample: SampleRequest) -> RequestHandle<'_> {
        let SampleRequest { group, prompt, params, stream, keep, continues, listener } = sample;
        let state = &mut *self.0.borrow_mut();
        let report = listener.as_ref().map_or(Report::Completions, |listener| Report::Tokens {
            alternatives: listener.alternatives,
        });
        let can_merge = |(other, request): &(u64, Generate)| {
            *other == group
                && [report, request.report] == [Report::Completions; 2]
                && (request.keep, request.continues) == (keep, continues)
                && (&request.params, &request.prompt) == (&params, &prompt)
        };
        if !state.unsent.last().is_some_and(can_merge) {
            let id = NEXT_REQUEST.fetch_add(1, Ordering::Relaxed);
            let streams = Vec::new();
            let request = Generate { id, prompt, params, streams, report, keep, continues };
            state.unsent.push((group, request));
        }
        let (_, request) = state.unsent.last_mut().expect("a request to merge into");
        let id = (request.id, request.streams.len());
        request.streams.push(stream);
        let (sender, completion) = oneshot::channel();
        state.awaited.insert(id, sender);
        state.listeners.extend(listener.map(|listener| (id.0, listener)));
        *state.handles.entry(id.0).or_default() += 1;
        RequestHandle { queue: self, id, completion }
    }

    /// How many responses the sampler has been sent and has not finished.
    pub fn running(&self) -> usize {
        let QueueState { unsent, awaited, listeners, .. } = &*self.0.borrow();
        let samples = |(_, it): &(u64, Generate)| {
            (0..it.streams.len()).filter(|&sample| awaited.contains_key(&(it.id, sample))).count()
        };
        // A listener may still be owed the last tokens of a response that is complete.
        let is_owed = listeners.keys().any(|&id| !awaited.contains_key(&(id, 0)));
        (awaited.len() - unsent.iter().map(samples).sum::<usize>()).max(is_owed.into())
    }

    /// Sends the sampler the new requests, and aborts those that are no longer wanted.
    pub fn flush(&self, sampler: &mut (impl StreamingSampler + ?Sized)) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        state.unsent.retain(|(_, request)| state.handles.contains_key(&request.id));
        if !state.unsent.is_empty() {
            sampler.generate(state.unsent.drain(..).map(|(_, request)| request).collect())?;
        }
        for (request, sample) in take(&mut state.stopped) {
            sampler.abort_sample(request, sample)?;
        }
        if !state.cancelled.is_empty() {
            sampler.abort(take(&mut state.cancelled))?;
        }
        Ok(())
    }

    /// Lets the sampler make some progress, and routes its completions and tokens.
    pub fn poll(&self, sampler: &mut (impl StreamingSampler + ?Sized)) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        for completion in sampler.poll()? {
            if let Some(sender) = state.awaited.remove(&(completion.request, completion.sample)) {
                // Dropping a handle removes its sender, so this receiver is still there.
                let _ = sender.send(completion);
            }
        }
        if state.listeners.is_empty() {
            return Ok(());
        }
        for token in sampler.drawn()?.tokens {
            let (request, is_last) = (token.request, token.finish.is_some());
            if let Some(listener) = state.listeners.get(&request) {
                (listener.on_token)(token);
            }
            if is_last {
                state.listeners.remove(&request);
            }
        }
        Ok(())
    }
}

impl RequestHandle<'_> {
    /// Ends the response where it is, if it has not ended.
    pub fn stop(&self) {
        let state = &mut *self.queue.0.borrow_mut();
        state.listeners.remove(&self.id.0);
        if state.awaited.remove(&self.id).is_some() {
            state.stopped.push(self.id);
        }
    }
}

impl Drop for RequestHandle<'_> {
    fn drop(&mut self) {
        let request = self.id.0;
        let handles = *self.queue.0.borrow().handles.get(&request).expect("at least this handle");
        if handles > 1 {
            self.stop();
            self.queue.0.borrow_mut().handles.insert(request, handles - 1);
            return;
        }
        let state = &mut *self.queue.0.borrow_mut();
        state.handles.remove(&request);
        state.awaited.remove(&self.id);
        state.listeners.remove(&request);
        state.stopped.retain(|&(other, _)| other != request);
        state.cancelled.push(request);
    }
}
