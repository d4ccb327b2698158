//! From an HTTP request to its response: the paths and the limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::{self, Body};
use axum::extract::rejection::PathRejection;
use axum::extract::{Extension, Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{Router, get, post};
use ferl_base::{Bytes, count};
use futures_util::stream::{self, StreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited};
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

/// Gives the backend that a path leads to, and the rest of the path.
pub type FindBackend = Box<dyn Fn(&str) -> Option<(Arc<dyn Backend>, &str)> + Send + Sync>;

type Shared = State<Arc<AppState>>;
/// What [`admit`] has found for a request.
type Found = Extension<Arc<dyn Backend>>;

struct AppState {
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

pub fn router(
    model: ServedModel,
    access: AccessPolicy,
    max_requests: usize,
    find_backend: FindBackend,
) -> Router {
    let state = Arc::new(AppState {
        model: Arc::new(model),
        access,
        find_backend,
        max_requests,
        permits: Arc::new(Semaphore::new(max_requests)),
        large_permits: Arc::new(Semaphore::new(LARGE_REQUESTS)),
        next_id: AtomicU64::new(0),
        started: now(),
    });
    let only = |allowed| move |method, uri, body| wrong_method(allowed, method, uri, body);
    let completions =
        |endpoint| post(move |state, backend, body| completions(endpoint, state, backend, body));
    let api = Router::new()
        .route("/v1/chat/completions", completions(Endpoint::Chat).fallback(only("POST")))
        .route("/v1/completions", completions(Endpoint::Completions).fallback(only("POST")))
        .route("/v1/models", get(list_models).fallback(only("GET")))
        .route("/v1/models/{*name}", get(show_model).fallback(only("GET")))
        .fallback(not_found)
        .with_state(state.clone());
    // `admit` shortens the path, so it goes around the routing.
    Router::new().fallback_service(api).layer(from_fn_with_state(state, admit))
}

/// Checks the key or the origin, finds the backend, and takes an episode's prefix off the path.
async fn admit(State(state): Shared, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    if let Err(error) = state.access.check(&head) {
        return refuse(error, body).await;
    }
    let Some((backend, path)) = (state.find_backend)(head.uri.path()) else {
        let message = "no episode has this address; use the base URL that the agent was given, before it returns";
        return refuse(ApiError::new(StatusCode::NOT_FOUND, message), body).await;
    };
    head.uri = path.parse().unwrap_or_default();
    head.extensions.insert(backend);
    next.run(Request::from_parts(head, body)).await
}

/// Discards the rest of the body first: a client that is cut off while it sends never reads why.
async fn refuse(error: ApiError, mut body: Body) -> Response {
    let _ = timeout(DISCARD_TIME, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    (error.status, json_response(&error.body())).into_response()
}

async fn not_found(uri: Uri, body: Body) -> Response {
    let message =
        format!("{uri} does not exist; use /v1/chat/completions, /v1/completions or /v1/models");
    refuse(ApiError::new(StatusCode::NOT_FOUND, message), body).await
}

async fn wrong_method(allowed: &str, method: Method, uri: Uri, body: Body) -> Response {
    let message = format!("{uri} takes {allowed}, not {method}");
    refuse(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message), body).await
}

async fn list_models(State(state): Shared) -> Response {
    json_response(&json!({"object": "list", "data": [model_card(&state.model, state.started)]}))
}

async fn show_model(
    State(state): Shared,
    backend: Found,
    name: Result<Path<String>, PathRejection>,
    body: Body,
) -> Response {
    let name = name.map_or_else(|_| char::REPLACEMENT_CHARACTER.into(), |Path(name)| name);
    if name != state.model.name && backend.history().is_none() {
        return refuse(ApiError::unknown_model(&name, &state.model), body).await;
    }
    json_response(&model_card(&state.model, state.started))
}

async fn completions(
    endpoint: Endpoint,
    state: Shared,
    backend: Found,
    mut body: Body,
) -> Response {
    match complete(endpoint, &state, backend.0, &mut body).await {
        Ok(response) => response,
        Err(error) => refuse(error, body).await,
    }
}

async fn complete(
    endpoint: Endpoint,
    state: &AppState,
    backend: Arc<dyn Backend>,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let permit = state.permits.clone().try_acquire_owned().map_err(|_| {
        let open = count(state.max_requests, "request");
        let message = format!("the server is full, with {open}; retry, or raise --max-requests");
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("rate_limit_exceeded")
    })?;
    let (body, model) = (read(body).await?, state.model.clone());
    let large_permit = match body.len() as u64 > SMALL_BODY.0 {
        true => Some(state.large_permits.clone().acquire_owned().await),
        false => None,
    };
    // Encoding a long prompt would hold up every stream. It keeps its permits if its client leaves.
    let parse = move || {
        let _large_permit = large_permit;
        let request = CompletionRequest::read(endpoint, &body, &model, backend.history())?;
        Ok((request, backend, permit))
    };
    let (request, backend, permit) = spawn_blocking(parse).await.map_err(ApiError::internal)??;

    let first_id = state.next_id.fetch_add(request.choices() as u64, Ordering::Relaxed);
    let tokens = backend.submit(&request, first_id);
    let generation = Generation::new(&request, tokens, state.model.clone(), permit);
    let builder = ResponseBuilder::new(&request, &state.model);
    if !request.streams {
        return Ok(json_response(&builder.whole(generation).await?));
    }
    let chunks = builder.chunks(generation).map(|chunk| chunk.to_string());
    let events = chunks.chain(stream::iter(["[DONE]".into()])).map(|it| Event::default().data(it));
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).into_response())
}

async fn read(body: &mut Body) -> Result<body::Bytes, ApiError> {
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

fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
