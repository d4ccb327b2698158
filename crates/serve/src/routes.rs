//! From an HTTP request to its response: the paths and the limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferl_base::{Bytes, count};
use futures_util::stream::{self, Stream, StreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::body::{self, Frame, Incoming};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::ServedModel;
use crate::access::AccessPolicy;
use crate::generation::{Backend, Generation};
use crate::openai::{ApiError, CompletionRequest, Endpoint, model_card, now};
use crate::response::ResponseBuilder;

const MAX_BODY: Bytes = Bytes(8_000_000);
/// Larger requests take turns, which always leaves a thread to encode the small ones.
const SMALL_BODY: Bytes = Bytes(100_000);
pub const LARGE_REQUESTS: usize = 2;
const BODY_TIME: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(5);

type Body = UnsyncBoxBody<body::Bytes, Infallible>;
type Response = hyper::Response<Body>;

/// Gives the backend that a path leads to, and the rest of the path.
pub type FindBackend = Box<dyn Fn(&str) -> Option<(Arc<dyn Backend>, &str)> + Send + Sync>;

pub struct Routes {
    model: Arc<ServedModel>,
    access: AccessPolicy,
    find_backend: FindBackend,
    max_requests: usize,
    /// One permit for each request that may be open.
    permits: Arc<Semaphore>,
    /// One permit for each large request that may be parsed and encoded at once.
    large_permits: Arc<Semaphore>,
    next_id: AtomicU64,
    started: u64,
}

impl Routes {
    pub fn new(
        model: ServedModel,
        access: AccessPolicy,
        max_requests: usize,
        find_backend: FindBackend,
    ) -> Self {
        Self {
            model: Arc::new(model),
            access,
            find_backend,
            max_requests,
            permits: Arc::new(Semaphore::new(max_requests)),
            large_permits: Arc::new(Semaphore::new(LARGE_REQUESTS)),
            next_id: AtomicU64::new(0),
            started: now(),
        }
    }

    pub async fn respond(&self, request: Request<Incoming>) -> Response {
        let (head, mut body) = request.into_parts();
        match self.route(&head, &mut body).await {
            Ok(response) => response,
            Err(error) => {
                // A client that is cut off while it sends would never read why.
                let discard = async { while let Some(Ok(_)) = body.frame().await {} };
                let _ = timeout(DISCARD_TIME, discard).await;
                json_response(error.status, &error.body())
            }
        }
    }

    async fn route(&self, head: &Parts, body: &mut Incoming) -> Result<Response, ApiError> {
        self.access.check(head)?;
        let message = "no episode has this address; use the base URL that the agent was given, before it returns";
        let (backend, path) = (self.find_backend)(head.uri.path())
            .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, message))?;
        let allow = |method: Method| {
            let message = || format!("{path} takes {method}, not {}", head.method);
            (head.method == method)
                .then_some(())
                .ok_or_else(|| ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message()))
        };
        let card = || model_card(&self.model, self.started);
        let endpoint = match (path, path.strip_prefix("/v1/models/")) {
            ("/v1/chat/completions", _) => Endpoint::Chat,
            ("/v1/completions", _) => Endpoint::Completions,
            ("/v1/models", _) => {
                allow(Method::GET)?;
                let list = json!({"object": "list", "data": [card()]});
                return Ok(json_response(StatusCode::OK, &list));
            }
            (_, Some(name)) => {
                allow(Method::GET)?;
                // Clients escape the slashes in a name.
                let name = percent_decode_str(name).decode_utf8_lossy();
                if name != self.model.name && backend.history().is_none() {
                    return Err(ApiError::unknown_model(&name, &self.model));
                }
                return Ok(json_response(StatusCode::OK, &card()));
            }
            _ => {
                let message = format!(
                    "{path} does not exist; use /v1/chat/completions, /v1/completions or /v1/models"
                );
                return Err(ApiError::new(StatusCode::NOT_FOUND, message));
            }
        };
        allow(Method::POST)?;
        self.complete(backend, endpoint, body).await
    }

    async fn complete(
        &self,
        backend: Arc<dyn Backend>,
        endpoint: Endpoint,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| {
            let open = count(self.max_requests, "request");
            let message =
                format!("the server is full, with {open}; retry, or raise --max-requests");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("rate_limit_exceeded")
        })?;
        let (body, model) = (read(body).await?, self.model.clone());
        let large_permit = match body.len() as u64 > SMALL_BODY.0 {
            true => Some(self.large_permits.clone().acquire_owned().await),
            false => None,
        };
        // Encoding a long prompt would hold up every stream. It keeps its permits even if its
        // client leaves.
        let parse = move || {
            let _large_permit = large_permit;
            let request = CompletionRequest::read(endpoint, &body, &model, backend.history())?;
            Ok((request, backend, permit))
        };
        let (request, backend, permit) =
            spawn_blocking(parse).await.map_err(ApiError::internal)??;

        let first_id = self.next_id.fetch_add(request.choices() as u64, Ordering::Relaxed);
        let tokens = backend.submit(&request, first_id);
        let generation = Generation::new(&request, tokens, self.model.clone(), permit);
        let reply = ResponseBuilder::new(&request, &self.model);
        Ok(if request.streams {
            event_response(reply.chunks(generation))
        } else {
            json_response(StatusCode::OK, &reply.whole(generation).await?)
        })
    }
}

async fn read(body: &mut Incoming) -> Result<body::Bytes, ApiError> {
    let limited = Limited::new(body, MAX_BODY.0 as usize);
    let (status, message) = match timeout(BODY_TIME, limited.collect()).await {
        Ok(Ok(collected)) => return Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is larger than {MAX_BODY}; send less at once"),
        ),
        Ok(Err(error)) => (StatusCode::BAD_REQUEST, format!("cannot read the request: {error}")),
        Err(_) => (
            StatusCode::REQUEST_TIMEOUT,
            format!("the request did not arrive within {BODY_TIME:?}; send it again"),
        ),
    };
    Err(ApiError::new(status, message))
}

fn json_response(status: StatusCode, value: &Value) -> Response {
    let mut response = Response::new(Full::from(value.to_string()).boxed_unsync());
    *response.status_mut() = status;
    let json = HeaderValue::from_static("application/json");
    response.headers_mut().insert(CONTENT_TYPE, json);
    response
}

/// Server-sent events, with OpenAI's mark at the end.
fn event_response(chunks: impl Stream<Item = Value> + Send + 'static) -> Response {
    let frames = (chunks.map(|chunk| chunk.to_string()))
        .chain(stream::iter(["[DONE]".to_owned()]))
        .map(|data| Ok(Frame::data(format!("data: {data}\n\n").into())));
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}
