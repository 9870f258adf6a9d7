//! Requests to the servers that a test has started.

use crate::PATIENCE;

/// The body of a successful answer.
pub fn http_get(url: &str) -> Option<String> {
    let request = ureq::get(url).config().proxy(None).timeout_global(Some(PATIENCE)).build();
    request.call().ok()?.body_mut().read_to_string().ok()
}
