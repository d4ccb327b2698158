//! From an HTTP request to its response: the paths and the limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::{self, Body};
use axum::extract::rejection::PathRejection;
use axum::extract::{Extension, Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{Router, get, post};
use ferl_base::{Bytes, count};
use futures_util::stream::{self, StreamExt};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::access::AccessPolicy;
use crate::generation::{Backend, Generation};
use crate::images::{ImagePolicy, bytes_besides_files};
use crate::openai::{ApiError, CompletionRequest, Endpoint, ParsedRequest, model_card, now};
use crate::response::ResponseBuilder;
use crate::{ServedModel, keep_alive};

/// Without its images.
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
    images: Option<ImagePolicy>,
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
    images: Option<ImagePolicy>,
    find_backend: FindBackend,
) -> Router {
    let state = Arc::new(AppState {
        model: Arc::new(model),
        access,
        find_backend,
        max_requests,
        images,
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
    let limit = state.images.as_ref().map_or(MAX_BODY, |images| images.max_request);
    let (body, permit) = (read(body, limit).await?, Arc::new(permit));
    let request = prepare(endpoint, state, &backend, body, &permit).await?;

    let first_id = state.next_id.fetch_add(request.choices() as u64, Ordering::Relaxed);
    let tokens = backend.submit(&request, first_id);
    let generation = Generation::new(&request, tokens, state.model.clone(), permit);
    let builder = ResponseBuilder::new(&request, &state.model);
    if !request.streams {
        return keep_alive::json(builder.whole(generation), backend).await;
    }
    let chunks = builder.chunks(generation).map(|chunk| chunk.to_string());
    Ok(keep_alive::events(chunks.chain(stream::iter(["[DONE]".into()])), backend))
}

/// Parses, decodes and encodes on other threads, since each would hold up every stream.
async fn prepare(
    endpoint: Endpoint,
    state: &AppState,
    backend: &Arc<dyn Backend>,
    body: body::Bytes,
    permit: &Arc<OwnedSemaphorePermit>,
) -> Result<CompletionRequest, ApiError> {
    let large_permit = match body.len() as u64 > SMALL_BODY.0 {
        true => Some(state.large_permits.clone().acquire_owned().await),
        false => None,
    };
    // The permits go with the work, which goes on if its client leaves.
    let permits = (permit.clone(), large_permit);
    let (model, is_episode) = (state.model.clone(), backend.history().is_some());
    let parse = move || {
        if body.len() as u64 > MAX_BODY.0 && bytes_besides_files(&body) as u64 > MAX_BODY.0 {
            let message = format!("the request has over {MAX_BODY} besides its images; send less");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok((ParsedRequest::new(endpoint, &body, &model, is_episode)?, permits))
    };
    let (mut parsed, permits) = spawn_blocking(parse).await.map_err(ApiError::internal)??;

    let parts = parsed.take_images();
    let media = match (parts.first(), &state.images) {
        (None, _) => Arc::default(),
        (Some(_), Some(images)) => images.load(parts, parsed.context, &backend.row_media()).await?,
        (Some(part), None) => return Err(no_images(&part.field, &state.model)),
    };
    let (model, backend) = (state.model.clone(), backend.clone());
    let encode = move || {
        let _permits = permits;
        parsed.encode(media, &model, backend.history())
    };
    spawn_blocking(encode).await.map_err(ApiError::internal)?
}

/// Leaves out the error's subject, which may be a path on the server.
fn no_images(field: &str, model: &ServedModel) -> ApiError {
    let cause = model.tokenizer.media().err().map(|error| error.problems()[0].cause.clone());
    let cause = cause.map_or_else(String::new, |cause| format!(" ({cause})"));
    ApiError::invalid(field, format!("the model takes no images{cause}; send only text"))
        .coded("unsupported_parameter")
}

async fn read(body: &mut Body, limit: Bytes) -> Result<body::Bytes, ApiError> {
    let limited = Limited::new(body, limit.0 as usize);
    let (status, message) = match timeout(BODY_TIME, limited.collect()).await {
        Ok(Ok(collected)) => return Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is larger than {limit}; send less at once"),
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
