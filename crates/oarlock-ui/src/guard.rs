//! Keeps out the machine's other users, and other sites in the user's browser.
//!
//! The token is no cookie, since a browser would send that to every port of this machine.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::{Site, refusal};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Any port will do, since a tunnel may have its own.
fn is_loopback(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    ["localhost", "127.0.0.1", "[::1]"].iter().any(|each| each.eq_ignore_ascii_case(name))
}

fn has_token(request: &Request, token: &str) -> bool {
    let in_header =
        request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
    let in_query = || request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix("token="));
    // Hashes are compared in constant time.
    in_header
        .or_else(in_query)
        .is_some_and(|given| blake3::hash(given.as_bytes()) == blake3::hash(token.as_bytes()))
}

pub(crate) async fn guard(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let mut response =
        if !request.headers().get(header::HOST).is_some_and(|host| host.to_str().is_ok_and(is_loopback)) {
            refusal(StatusCode::FORBIDDEN, "this page is served to localhost alone")
        } else if request.uri().path().starts_with("/api") && !has_token(&request, &site.token) {
            refusal(
                StatusCode::UNAUTHORIZED,
                "the token is missing or old; open the link that `oarlock ui` printed",
            )
        } else {
            next.run(request).await
        };
    let defaults = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in defaults {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
