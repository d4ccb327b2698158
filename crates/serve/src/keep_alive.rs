//! Response bodies that keep a client's read timeout from running out while sampling is paused.
//!
//! They send bytes that mean nothing: comments between events, and spaces before JSON.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, StreamExt};
use serde_json::Value;
use tokio::time::timeout;

use crate::generation::Backend;
use crate::openai::ApiError;

/// The longest that a client hears nothing during a pause.
const PERIOD: Duration = Duration::from_millis(250);

/// The `items`, and a `None` after each period without one that ends in a pause.
fn with_heartbeats<T>(
    items: impl Stream<Item = T>,
    backend: Arc<dyn Backend>,
) -> impl Stream<Item = Option<T>> {
    stream::unfold((Box::pin(items), backend), async |(mut items, backend)| {
        loop {
            match timeout(PERIOD, items.next()).await {
                Ok(item) => return Some((Some(item?), (items, backend))),
                Err(_) if backend.is_paused() => return Some((None, (items, backend))),
                Err(_) => {}
            }
        }
    })
}

/// Server-sent events, one for each of `data`.
pub fn events(
    data: impl Stream<Item = String> + Send + 'static,
    backend: Arc<dyn Backend>,
) -> Response {
    let event = |data: Option<String>| match data {
        Some(data) => Event::default().data(data),
        None => Event::DEFAULT_KEEP_ALIVE,
    };
    Sse::new(with_heartbeats(data, backend).map(event).map(Ok::<_, Infallible>)).into_response()
}

/// One JSON value. Once a space has been sent, so has the status, and an error is only a body.
pub async fn json(
    reply: impl Future<Output = Result<Value, ApiError>> + Send + 'static,
    backend: Arc<dyn Backend>,
) -> Result<Response, ApiError> {
    let mut parts = Box::pin(with_heartbeats(stream::once(reply), backend));
    let body = match parts.next().await.flatten() {
        Some(reply) => Body::from(reply?.to_string()),
        None => Body::from_stream(stream::iter([None]).chain(parts).map(|part| {
            Ok::<_, Infallible>(match part {
                Some(reply) => reply.unwrap_or_else(|error| error.body()).to_string(),
                None => " ".to_owned(),
            })
        })),
    };
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}
