//! From an HTTP request to its response: the key, the limits and the paths.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferl_base::{Bytes, count};
use futures_util::stream::{self, Stream, StreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::body::{self, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::answer::Answer;
use crate::engine::Handle;
use crate::gateway::{Line, Lines};
use crate::openai::{ApiError, Endpoint, Order, Reply, model_card, now};
use crate::origin::OriginPolicy;
use crate::{Access, Model};

const MAX_BODY: Bytes = Bytes(8_000_000);
/// Larger requests take turns, which always leaves a thread to encode the small ones.
const SMALL_BODY: Bytes = Bytes(100_000);
pub const LARGE_REQUESTS: usize = 2;
const BODY_TIME: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(5);

type Body = UnsyncBoxBody<body::Bytes, Infallible>;
type Response = hyper::Response<Body>;

/// What draws the tokens.
pub enum Backend {
    Engine(Handle),
    Episodes(Lines),
}

/// The same for one request.
enum Source {
    Engine(Handle),
    Episode(Line),
}

pub struct Routes {
    model: Arc<Model>,
    access: Access,
    origins: OriginPolicy,
    backend: Backend,
    /// One for each request that may be open.
    places: Arc<Semaphore>,
    /// One for each large request that may be parsed and encoded at once.
    large_places: Arc<Semaphore>,
    next_id: AtomicU64,
    started: u64,
}

impl Routes {
    pub fn new(model: Model, access: Access, origins: OriginPolicy, backend: Backend) -> Self {
        Self {
            model: Arc::new(model),
            places: Arc::new(Semaphore::new(access.max_requests)),
            large_places: Arc::new(Semaphore::new(LARGE_REQUESTS)),
            access,
            origins,
            backend,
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
        self.check_access(head)?;
        let (source, path) = self.source(head.uri.path())?;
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
                if name != self.model.name && matches!(source, Source::Engine(_)) {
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
        self.complete(source, endpoint, body).await
    }

    fn source<'a>(&self, path: &'a str) -> Result<(Source, &'a str), ApiError> {
        match &self.backend {
            Backend::Engine(handle) => Ok((Source::Engine(handle.clone()), path)),
            Backend::Episodes(lines) => {
                let message = "no episode has this address; use the base URL that the agent was given, before it returns";
                let (line, path) = lines
                    .find(path)
                    .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, message))?;
                Ok((Source::Episode(line), path))
            }
        }
    }

    fn check_access(&self, head: &Parts) -> Result<(), ApiError> {
        let Some(key) = &self.access.api_key else {
            return self.origins.check(head);
        };
        let given = (head.headers.get(AUTHORIZATION))
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if given.is_some_and(|(_, given)| given.as_bytes().ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"))
    }

    async fn complete(
        &self,
        source: Source,
        endpoint: Endpoint,
        body: &mut Incoming,
    ) -> Result<Response, ApiError> {
        let place = self.places.clone().try_acquire_owned().map_err(|_| {
            let open = count(self.access.max_requests, "request");
            let message =
                format!("the server is full, with {open}; retry, or raise --max-requests");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("rate_limit_exceeded")
        })?;
        let (body, model) = (read(body).await?, self.model.clone());
        let large_place = match body.len() as u64 > SMALL_BODY.0 {
            true => Some(self.large_places.clone().acquire_owned().await),
            false => None,
        };
        // Encoding a long prompt would hold up every stream. It keeps its places even if its
        // client leaves.
        let reading = move || {
            let _large_place = large_place;
            let line = match &source {
                Source::Engine(_) => None,
                Source::Episode(line) => Some(line),
            };
            (Order::read(endpoint, &body, &model, line), source, place)
        };
        let (order, source, place) =
            (tokio::task::spawn_blocking(reading).await).map_err(ApiError::internal)?;
        let order = order?;

        let first_id = self.next_id.fetch_add(order.choices() as u64, Ordering::Relaxed);
        let generation = match source {
            Source::Engine(handle) => handle.start(&order, first_id),
            Source::Episode(line) => line.start(&order, first_id),
        };
        let answer = Answer::new(&order, generation, self.model.clone(), place);
        let reply = Reply::new(&order, &self.model);
        Ok(if order.streams {
            event_response(reply.chunks(answer))
        } else {
            json_response(StatusCode::OK, &reply.whole(answer).await?)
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
