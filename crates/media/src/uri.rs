//! The little of URIs' syntax that sources need.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};

/// The `data:` URI as which a file travels in JSON.
pub fn data_uri(file: &[u8]) -> String {
    let mut uri = String::from("data:;base64,");
    STANDARD.encode_string(file, &mut uri);
    uri
}

/// `None` for a path, which may have a colon too.
pub(crate) fn scheme(address: &str) -> Option<&str> {
    let (scheme, rest) = address.split_once(':')?;
    let is_word = !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (is_word && (rest.starts_with("//") || scheme.eq_ignore_ascii_case("data"))).then_some(scheme)
}

/// The bytes of a `data:` URI. Its media type is not read, since the bytes tell their format.
pub(crate) fn data(uri: &str) -> Result<Vec<u8>, &'static str> {
    let is_base64 = |header: &str| header.to_ascii_lowercase().ends_with(";base64");
    let (_, payload) = (uri.split_once(',').filter(|(header, _)| is_base64(header)))
        .ok_or("the data: URI has no \";base64,\"")?;
    let decode = |text: &str| STANDARD_NO_PAD.decode(text.trim_end_matches('='));
    // Some encoders wrap their lines.
    let unwrapped = |_| decode(&payload.split_ascii_whitespace().collect::<String>());
    decode(payload).or_else(unwrapped).map_err(|_| "the data: URI is not valid base64")
}

/// The path of a `file://` URI.
pub(crate) fn file_path(uri: &str) -> PathBuf {
    let rest = &uri["file://".len()..];
    let rest = rest.strip_prefix("localhost").filter(|path| path.starts_with('/')).unwrap_or(rest);
    let mut pieces = rest.split('%');
    let mut path = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let digits = piece.get(..2).filter(|two| two.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
        path.push(byte.unwrap_or(b'%'));
        path.extend(piece[if byte.is_some() { 2 } else { 0 }..].bytes());
    }
    OsString::from_vec(path).into()
}

/// What lies between `//` and the path, if the URL is an http(s) one.
pub(crate) fn authority(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_once("://")?;
    let is_http = ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    rest.split(['/', '?', '#']).next().filter(|_| is_http)
}

/// The host of an http(s) URL that has no credentials, escapes or anything else before its path
/// that two parsers might read differently.
pub(crate) fn plain_host(url: &str) -> Option<&str> {
    let authority = authority(url)?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        && port.bytes().all(|byte| byte.is_ascii_digit());
    (is_plain && !host.is_empty()).then_some(host)
}

/// For messages: quoted, cut short, and without a URL's credentials or query, which may be secret.
pub(crate) fn excerpt(address: &str) -> String {
    let mut shown = address.to_owned();
    if let Some(authority) = authority(address) {
        let host = authority.rsplit('@').next().unwrap_or(authority);
        shown = address.split(['?', '#']).next().unwrap_or(address).replacen(authority, host, 1);
    }
    let most = if scheme(address).is_some_and(|scheme| scheme == "data") { 30 } else { 200 };
    match shown.char_indices().nth(most) {
        Some((end, _)) => format!("{:?}...", &shown[..end]),
        None => format!("{shown:?}"),
    }
}
