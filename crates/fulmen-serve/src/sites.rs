//! Which host names and which web pages may call the server.
//!
//! A browser lets any page send requests to a local port, and names that page's site in `Origin`. A
//! page can also point its own name at this machine (DNS rebinding), which shows in `Host`.

use std::net::IpAddr;
use std::str::FromStr;

use axum::http::header::{HOST, ORIGIN, RETRY_AFTER};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use fulmen_formats::identity::ModelIdentity;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::api_error::{ApiError, MAX_QUOTED_NAME_CHARS, first_chars};
use crate::options::ServerOptions;
use crate::request_id::{REQUEST_ID_HEADER, TYPESAFE_ID_HEADER};

/// Stands for every host, or for every origin.
const ANY: &str = "*";

/// Why a text names no host or origin.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum SiteError {
    #[error("give a name without a scheme or a port, such as models.example.org, or *")]
    NotAHost,
    #[error("give a scheme, a name and any port, such as https://app.example.org:8443, or *")]
    NotAnOrigin,
}

/// A host's name in lower case, or `*`.
#[derive(Clone, Debug)]
pub struct AllowedHost(String);

impl FromStr for AllowedHost {
    type Err = SiteError;

    fn from_str(text: &str) -> Result<Self, SiteError> {
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if text == ANY || (!text.is_empty() && text.bytes().all(is_name)) {
            Ok(Self(normalized_host(text)))
        } else {
            Err(SiteError::NotAHost)
        }
    }
}

/// An origin as a browser spells it, or `*`.
#[derive(Clone, Debug)]
pub struct AllowedOrigin(String);

impl FromStr for AllowedOrigin {
    type Err = SiteError;

    fn from_str(text: &str) -> Result<Self, SiteError> {
        if text == ANY {
            return Ok(Self(ANY.into()));
        }
        let uri: Uri = text
            .to_lowercase()
            .parse()
            .or(Err(SiteError::NotAnOrigin))?;
        let (Some(scheme), Some(host)) = (uri.scheme_str(), uri.host()) else {
            return Err(SiteError::NotAnOrigin);
        };
        if uri.path() != "/" || host.contains(ANY) {
            return Err(SiteError::NotAnOrigin);
        }
        Ok(Self(match (scheme, uri.port_u16()) {
            (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
            (_, Some(port)) => format!("{scheme}://{host}:{port}"),
        }))
    }
}

/// Names ignore case, and may end with a dot.
fn normalized_host(name: &str) -> String {
    name.trim_end_matches('.').to_lowercase()
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    let value = headers.get(name)?;
    Some(String::from_utf8_lossy(value.as_bytes()).to_lowercase())
}

/// Refuses a request that may come from a foreign web page. A browser always sends `Host`, and
/// sends `Origin` with every request that could change something or whose answer a page could read.
pub fn check_site(options: &ServerOptions, headers: &HeaderMap) -> Result<(), ApiError> {
    let host = header_text(headers, HOST);
    if let Some(host) = &host {
        let authority = host.parse::<Authority>();
        let name = normalized_host(authority.as_ref().map_or(host, Authority::host));
        if !is_allowed_host(&options.allowed_hosts, &name) {
            return Err(ApiError::ForeignHost(first_chars(
                name,
                MAX_QUOTED_NAME_CHARS,
            )));
        }
    }
    if let Some(origin) = header_text(headers, ORIGIN) {
        let is_own = origin
            .split_once("://")
            .is_some_and(|(_, authority)| Some(authority) == host.as_deref());
        if !is_own && !is_allowed_origin(&options.allowed_origins, origin.as_bytes()) {
            return Err(ApiError::ForeignOrigin(first_chars(
                origin,
                MAX_QUOTED_NAME_CHARS,
            )));
        }
    }
    Ok(())
}

/// Nobody else can point an address or `localhost` at this machine.
fn is_allowed_host(allowed: &[AllowedHost], name: &str) -> bool {
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_localhost = name == "localhost" || name.ends_with(".localhost");
    is_address || is_localhost || allowed.iter().any(|host| host.0 == ANY || host.0 == name)
}

fn is_allowed_origin(allowed: &[AllowedOrigin], origin: &[u8]) -> bool {
    allowed
        .iter()
        .any(|allowed| allowed.0 == ANY || allowed.0.as_bytes() == origin)
}

/// Tells browsers that the pages of the `allowed` origins may read the responses. With none, there
/// is no layer, as it would answer every `OPTIONS` request.
pub fn cors_layer(allowed: &[AllowedOrigin]) -> Option<CorsLayer> {
    if allowed.is_empty() {
        return None;
    }
    let allowed = allowed.to_vec();
    let is_allowed =
        move |origin: &HeaderValue, _: &_| is_allowed_origin(&allowed, origin.as_bytes());
    let layer = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST])
        // The SDKs send many headers of their own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([
            REQUEST_ID_HEADER,
            TYPESAFE_ID_HEADER,
            HeaderName::from_static(ModelIdentity::HEADER),
            RETRY_AFTER,
        ]);
    Some(layer)
}
