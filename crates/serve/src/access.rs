//! Checks the API key, and keeps web pages away from a server that has none.
//!
//! A browser lets any page send a form or plain text to any address. It also lets a page read the
//! replies, if the page's own name is made to resolve to this machine (DNS rebinding).

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode, Uri};
use subtle::ConstantTimeEq;

use crate::images::ImagePolicy;
use crate::openai::ApiError;

pub struct Access {
    /// The bearer token that every request must carry.
    pub api_key: Option<String>,
    /// The most requests that may be running or waiting.
    pub max_requests: usize,
    /// `None` if the model reads only text.
    pub images: Option<ImagePolicy>,
}

pub struct AccessPolicy {
    api_key: Option<String>,
    /// The name that the server was told to listen on, unless other machines can reach it, which
    /// they may do under any name.
    loopback_name: Option<String>,
}

impl AccessPolicy {
    pub fn new(api_key: Option<String>, name: &str, address: IpAddr) -> Self {
        let loopback_name = address.to_canonical().is_loopback().then(|| name.to_owned());
        Self { api_key, loopback_name }
    }

    pub fn check(&self, head: &Parts) -> Result<(), ApiError> {
        let Some(key) = &self.api_key else { return self.check_origin(head) };
        let given = (head.headers.get(AUTHORIZATION))
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if given.is_some_and(|(_, given)| given.as_bytes().ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"))
    }

    fn check_origin(&self, head: &Parts) -> Result<(), ApiError> {
        let headers = &head.headers;
        if let Some(own_name) = &self.loopback_name {
            for header in [HOST, ORIGIN] {
                let mut values = headers.get_all(&header).iter();
                if let Some(value) = values.find(|value| !names_this_machine(value, own_name)) {
                    let message = format!(
                        "the {header} header is {value:?}, and without an API key only this \
                         machine is served; connect to 127.0.0.1 or localhost, or give \
                         `ferl serve` a key"
                    );
                    return Err(ApiError::new(StatusCode::FORBIDDEN, message));
                }
            }
        }
        // Only browsers send these. `curl -d` calls its JSON a form, and is let in.
        let browser_headers = ["origin", "referer", "sec-fetch-site"];
        let is_from_page = browser_headers.into_iter().any(|header| headers.contains_key(header));
        if is_from_page
            && head.method == Method::POST
            && !headers.get(CONTENT_TYPE).is_some_and(is_json)
        {
            let message = "a web page must send `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        Ok(())
    }
}

/// `value` is a `Host` or an `Origin`. Any port will do, since a tunnel changes it.
fn names_this_machine(value: &HeaderValue, own_name: &str) -> bool {
    let uri = Uri::try_from(value.as_bytes()).ok();
    let Some(host) = uri.as_ref().and_then(Uri::host) else {
        return false;
    };
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => ["localhost", own_name].iter().any(|name| host.eq_ignore_ascii_case(name)),
    }
}

fn is_json(content_type: &HeaderValue) -> bool {
    let media_type = content_type.as_bytes().split(|&byte| byte == b';').next();
    media_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"application/json"))
}
