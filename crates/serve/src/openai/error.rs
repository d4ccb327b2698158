use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::ServedModel;

/// Why a request gets no answer. Its message gives the cause, and then the remedy.
#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// A mistake in the request's field `param`.
    pub fn invalid(param: &str, message: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format!("{param}: {message}"));
        Self { param: Some(param.to_owned()), ..error }
    }

    pub fn unsupported(param: &str, remedy: impl Display) -> Self {
        Self::invalid(param, format!("ferl does not support this; {remedy}"))
            .coded("unsupported_parameter")
    }

    pub fn unknown_model(name: &str, model: &ServedModel) -> Self {
        let message = format!("`{name}` is not served here; ask for `{}`", model.name);
        let error = Self::invalid("model", message).coded("model_not_found");
        Self { status: StatusCode::NOT_FOUND, ..error }
    }

    pub fn stopping() -> Self {
        let message = "the server is stopping; send the request again once it is back";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}
