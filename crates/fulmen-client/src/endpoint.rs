//! HTTP requests to one server, retried with exponential backoff while it is busy or down.

use std::fmt;
use std::io::Read;
use std::thread;
use std::time::{Duration, SystemTime};

use fulmen_data::{QuestionServer, TrainedQuestions};
use fulmen_decision::BoxedError;
use fulmen_decision::json::Json;
use fulmen_formats::identity::ModelIdentity;
use reqwest::Url;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};

use crate::error::{AttemptError, ClientError, ErrorResponse, RequestFailure, RowRejection};

const DEFAULT_ROUTE: &str = "/v1/systemone";
/// The routes that a user's URL may end with. Both take the same requests.
const KNOWN_ROUTES: [&str; 2] = [DEFAULT_ROUTE, "/api/alpha/decisions"];
const MAX_RESPONSE_BYTES: u64 = 64 << 20;
/// An error message quotes at most this many characters of a response.
const MAX_QUOTED_CHARS: usize = 300;
const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
/// The longest wait before a retry, even if `Retry-After` asks for more.
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// How a server is called.
pub struct EndpointOptions {
    /// The bearer token.
    pub key: Option<String>,
    /// The `model` field of each request.
    pub model: String,
    /// The number of requests in flight at once.
    pub concurrency: usize,
    /// The most times that a failed request is sent again.
    pub retries: u32,
    /// The time limit of one attempt.
    pub timeout: Duration,
}

/// A client for one server.
pub struct Endpoint {
    client: Client,
    decision_url: Url,
    health_url: Url,
    questions_url: Url,
    pub(crate) options: EndpointOptions,
}

impl Endpoint {
    /// Creates a client. `url` is the server's root, its `/v1`, or the whole route.
    pub fn new(url: &str, options: EndpointOptions) -> Result<Self, ClientError> {
        let url = Url::parse(url).map_err(|_| ClientError::InvalidUrl)?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(ClientError::InvalidUrl);
        }
        let (root, route) = split_route(url.path());
        let mut decision_url = url.clone();
        decision_url.set_path(&format!("{root}{route}"));
        let mut health_url = url.clone();
        health_url.set_path(&format!("{root}/health"));
        let mut questions_url = url.clone();
        questions_url.set_path(&format!("{root}/v1/questions"));
        questions_url
            .query_pairs_mut()
            .append_pair("model", &options.model);

        // Redirects are not followed, so that the user's data goes only where the user sent it.
        let mut builder = Client::builder()
            .timeout(options.timeout)
            .redirect(reqwest::redirect::Policy::none());
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        Ok(Self {
            client: builder.build().map_err(ClientError::HttpSetup)?,
            decision_url,
            health_url,
            questions_url,
            options,
        })
    }

    /// The URL without its password and query, which may be secret.
    pub(crate) fn redacted_url(&self) -> String {
        self.decision_url.origin().ascii_serialization() + self.decision_url.path()
    }

    /// The body of `/health`, or null if the server has no usable one. Fails if the server cannot
    /// be reached.
    pub(crate) fn fetch_health(&self) -> Result<Json, ClientError> {
        match self.send_with_retries(|| self.client.get(self.health_url.clone())) {
            Ok(reply) if reply.status == 200 => Ok(Json::parse(&reply.body).unwrap_or(Json::Null)),
            Err(RequestFailure::Fatal(error)) => Err(error),
            _ => Ok(Json::Null),
        }
    }

    /// Whether `/health` answers 200 now, without any retry.
    pub fn is_ready(&self) -> bool {
        self.send_once(self.client.get(self.health_url.clone()))
            .is_ok_and(|reply| reply.status == 200)
    }

    /// Posts one request's `body`, and returns the parsed response.
    pub fn answer(&self, body: &str) -> Result<Json, ClientError> {
        self.post(body, None).map_err(|failure| match failure {
            RequestFailure::Refused(rejection) => ClientError::Rejected(rejection),
            RequestFailure::ServerError(response) => {
                ClientError::Rejected(Box::new(RowRejection::Status(response)))
            }
            RequestFailure::Fatal(error) => error,
        })
    }

    /// Like [`answer`](Self::answer), but its error tells whether other requests may succeed.
    /// Fails if the server says that another model answered than the one with `identity`.
    pub(crate) fn post(&self, body: &str, identity: Option<&str>) -> Result<Json, RequestFailure> {
        let reply = self.send_with_retries(|| {
            self.client
                .post(self.decision_url.clone())
                .header(CONTENT_TYPE, "application/json")
                .body(body.to_owned())
        })?;
        let endpoint = self.redacted_url();
        let is_another_model = match (identity, &reply.model_identity) {
            (Some(expected), Some(found)) => expected != found,
            _ => false,
        };
        let fatal_error = match reply.status {
            200 if is_another_model => ClientError::ModelChanged { endpoint },
            200 => match Json::parse(&reply.body) {
                Ok(response) => return Ok(response),
                Err(cause) => ClientError::InvalidJson { endpoint, cause },
            },
            // The request is malformed, too large or invalid, which says nothing about others.
            400 | 413 | 422 => {
                let rejection = RowRejection::Status(reply.to_error());
                return Err(RequestFailure::Refused(Box::new(rejection)));
            }
            401 | 403 => ClientError::Unauthorized {
                endpoint,
                response: reply.to_error(),
            },
            _ => ClientError::UnexpectedStatus {
                endpoint,
                response: reply.to_error(),
            },
        };
        Err(RequestFailure::Fatal(fatal_error))
    }

    /// Sends a request until it gets a reply that is not a transient failure, or until the retries
    /// are used up.
    fn send_with_retries(
        &self,
        build_request: impl Fn() -> RequestBuilder,
    ) -> Result<HttpReply, RequestFailure> {
        let mut retries_left = self.options.retries;
        let mut backoff = INITIAL_BACKOFF;
        loop {
            let mut wait = backoff;
            let error = match self.send_once(build_request()) {
                Ok(reply) if !reply.is_transient_failure() => return Ok(reply),
                Ok(reply) if retries_left == 0 && reply.may_be_caused_by_request() => {
                    return Err(RequestFailure::ServerError(reply.to_error()));
                }
                Ok(reply) => {
                    wait = wait.max(reply.retry_after.unwrap_or_default());
                    AttemptError::Status(reply.to_error())
                }
                Err(error) => error,
            };
            if retries_left == 0 {
                return Err(RequestFailure::Fatal(self.keeps_failing(error)));
            }
            thread::sleep(wait.min(MAX_BACKOFF));
            retries_left -= 1;
            backoff = backoff.saturating_mul(2);
        }
    }

    /// The error for giving up on this server.
    pub(crate) fn keeps_failing(&self, cause: AttemptError) -> ClientError {
        ClientError::KeepsFailing {
            endpoint: self.redacted_url(),
            cause,
        }
    }

    fn send_once(&self, mut request: RequestBuilder) -> Result<HttpReply, AttemptError> {
        if let Some(key) = &self.options.key {
            request = request.bearer_auth(key);
        }
        let response = request
            .send()
            .map_err(|error| AttemptError::Send(error.without_url()))?;
        let status = response.status().as_u16();
        let retry_after = retry_after(&response);
        let model_identity = response
            .headers()
            .get(ModelIdentity::HEADER)
            .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());

        let mut body = Vec::new();
        let size = response
            .take(MAX_RESPONSE_BYTES + 1)
            .read_to_end(&mut body)
            .map_err(AttemptError::Receive)?;
        if size as u64 > MAX_RESPONSE_BYTES {
            return Err(AttemptError::ResponseTooLarge {
                limit_bytes: MAX_RESPONSE_BYTES,
            });
        }
        Ok(HttpReply {
            status,
            retry_after,
            model_identity,
            body: String::from_utf8_lossy(&body).into(),
        })
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.redacted_url())
    }
}

impl QuestionServer for Endpoint {
    fn trained_questions(&self) -> Result<TrainedQuestions, BoxedError> {
        let reply = match self.send_with_retries(|| self.client.get(self.questions_url.clone())) {
            Ok(reply) => reply,
            Err(RequestFailure::Fatal(error)) => return Err(error.into()),
            Err(_) => return Ok(TrainedQuestions::default()),
        };
        if reply.status == 401 {
            let endpoint = self.redacted_url();
            let response = reply.to_error();
            return Err(ClientError::Unauthorized { endpoint, response }.into());
        }
        // Only Fulmen's server has this route.
        let body: serde_json::Value = serde_json::from_str(&reply.body).unwrap_or_default();
        let object = |key: &str| body[key].as_object().cloned().unwrap_or_default();
        Ok(TrainedQuestions {
            questions: object("questions"),
            columns: object("columns"),
            ..Default::default()
        })
    }
}

/// Splits a URL's path into the server's root and the route to post to.
fn split_route(path: &str) -> (&str, &'static str) {
    let path = path.trim_end_matches('/');
    for route in KNOWN_ROUTES {
        if let Some(root) = path.strip_suffix(route) {
            return (root, route);
        }
    }
    (path.strip_suffix("/v1").unwrap_or(path), DEFAULT_ROUTE)
}

/// The wait that the `Retry-After` header asks for.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    fulmen_formats::retry_after::parse(text, SystemTime::now())
}

/// An HTTP response that has been read completely.
struct HttpReply {
    status: u16,
    retry_after: Option<Duration>,
    /// The digest of the model that answered, if the server gives it.
    model_identity: Option<String>,
    body: String,
}

impl HttpReply {
    /// Whether a retry may succeed: on a timeout, a rate limit, or any server error except 501.
    fn is_transient_failure(&self) -> bool {
        matches!(self.status, 408 | 429 | 500 | 502..)
    }

    /// Whether this server error could come from one request's content, such as a row that crashes
    /// the model or makes a gateway time out.
    fn may_be_caused_by_request(&self) -> bool {
        matches!(self.status, 500 | 502 | 504)
    }

    /// Extracts the server's explanation from a JSON body's `detail` or `error`, or else takes the
    /// whole body. Control characters are replaced, as the text is printed to a terminal.
    fn to_error(&self) -> ErrorResponse {
        let json = Json::parse(&self.body).unwrap_or(Json::Null);
        let explanation = json
            .get("detail")
            .or(json.get("error"))
            .map(|error| error.get("message").unwrap_or(error))
            .and_then(Json::as_str)
            .unwrap_or(&self.body);
        let message = explanation
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c })
            .take(MAX_QUOTED_CHARS)
            .collect();
        ErrorResponse {
            status: self.status,
            message,
        }
    }
}
