//! Keeps web pages away from a server that has no key.
//!
//! A browser lets any page send a form or plain text to any address. It also lets a page read the
//! replies, if the page's own name is made to resolve to this machine (DNS rebinding).

use std::net::IpAddr;

use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode, Uri};

use crate::openai::ApiError;

pub struct OriginPolicy {
    /// The name that the server was told to listen on, unless other machines can reach it, which
    /// they may do under any name.
    loopback_name: Option<String>,
}

impl OriginPolicy {
    pub fn new(name: &str, address: IpAddr) -> Self {
        Self { loopback_name: address.to_canonical().is_loopback().then(|| name.to_owned()) }
    }

    pub fn check(&self, head: &Parts) -> Result<(), ApiError> {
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
        let signs = ["origin", "referer", "sec-fetch-site"];
        let is_from_page = signs.into_iter().any(|header| headers.contains_key(header));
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
