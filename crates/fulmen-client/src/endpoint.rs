//! Calls to one server, tried again while it is busy or down.

use std::error::Error;
use std::io::Read;
use std::thread;
use std::time::Duration;

use fulmen_decision::json::Json;
use reqwest::Url;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};

use crate::ClientError;

const ROUTES: [&str; 2] = ["/v1/systemone", "/api/alpha/decisions"];
const MAX_RESPONSE_BYTES: u64 = 64 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How a server is called.
pub struct Options {
    /// The bearer token.
    pub key: Option<String>,
    /// The `model` of each request.
    pub model: String,
    /// How many requests are under way at once.
    pub concurrency: usize,
    /// How often a request is sent again.
    pub retries: u32,
    /// For one attempt.
    pub timeout: Duration,
}

/// A server.
pub struct Endpoint {
    client: Client,
    route: Url,
    health: Url,
    pub(crate) options: Options,
}

/// Why a call gave no answer.
pub(crate) enum Failure {
    /// The server will not take this request, and may take others.
    Refused(String),
    /// The server fails on this request, and perhaps on all.
    Faulty(String),
    /// No further request would fare better.
    Fatal(String),
}

struct Reply {
    status: u16,
    pause: Option<Duration>,
    body: String,
}

impl Endpoint {
    /// `url` is the server's root, its `/v1`, or the whole route.
    pub fn new(url: &str, options: Options) -> Result<Self, ClientError> {
        let mut route = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or(ClientError::Endpoint(
                "--endpoint must be a URL, such as http://127.0.0.1:8741".into(),
            ))?;
        let (path, mut health) = (route.path().trim_end_matches('/').to_owned(), route.clone());
        let named = ROUTES
            .into_iter()
            .find_map(|own| Some((path.strip_suffix(own)?, own)));
        let (root, own) = named.unwrap_or((path.strip_suffix("/v1").unwrap_or(&path), ROUTES[0]));
        route.set_path(&format!("{root}{own}"));
        health.set_path(&format!("{root}/health"));
        // Records go only where the user sent them.
        let mut builder = Client::builder()
            .timeout(options.timeout)
            .redirect(reqwest::redirect::Policy::none());
        if matches!(route.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        let client = builder.build().map_err(|error| {
            ClientError::Endpoint(format!("cannot set up HTTP: {}", cause(&error)))
        })?;
        Ok(Self {
            client,
            route,
            health,
            options,
        })
    }

    /// The route without any password or query, which may be secret.
    pub(crate) fn name(&self) -> String {
        self.route.origin().ascii_serialization() + self.route.path()
    }

    /// What `/health` says, or null if the server has none.
    pub(crate) fn health(&self) -> Result<Json, ClientError> {
        match self.persist(|| self.client.get(self.health.clone())) {
            Ok(Reply {
                status: 200, body, ..
            }) => Ok(Json::parse(&body).unwrap_or(Json::Null)),
            Err(Failure::Fatal(reason)) => Err(ClientError::Endpoint(reason)),
            _ => Ok(Json::Null),
        }
    }

    /// Whether `/health` answers 200 now.
    pub fn is_ready(&self) -> bool {
        self.attempt(self.client.get(self.health.clone()))
            .is_ok_and(|reply| reply.status == 200)
    }

    /// The response to one request.
    pub fn answer(&self, body: &str) -> Result<Json, ClientError> {
        self.ask(body).map_err(
            |(Failure::Refused(reason) | Failure::Faulty(reason) | Failure::Fatal(reason))| {
                ClientError::Endpoint(reason)
            },
        )
    }

    pub(crate) fn ask(&self, body: &str) -> Result<Json, Failure> {
        let post = || {
            self.client
                .post(self.route.clone())
                .header(CONTENT_TYPE, "application/json")
                .body(body.to_owned())
        };
        let (reply, name) = (self.persist(post)?, self.name());
        match reply.status {
            200 => Json::parse(&reply.body).map_err(|error| {
                Failure::Fatal(format!("the answer of {name} is {error}; check the URL"))
            }),
            400 | 413 | 422 => Err(Failure::Refused(reply.describe())),
            401 | 403 => Err(Failure::Fatal(format!(
                "{name}: {}; pass --endpoint-key",
                reply.describe()
            ))),
            _ => Err(Failure::Fatal(format!(
                "{name}: {}; check the URL",
                reply.describe()
            ))),
        }
    }

    /// The first reply that is no passing fault.
    fn persist(&self, request: impl Fn() -> RequestBuilder) -> Result<Reply, Failure> {
        let (mut attempts, mut backoff) = (0, FIRST_PAUSE);
        loop {
            let (fault, pause) = match self.attempt(request()) {
                Ok(reply)
                    if attempts == self.options.retries
                        && matches!(reply.status, 500 | 502 | 504) =>
                {
                    return Err(Failure::Faulty(reply.describe()));
                }
                Ok(reply) if matches!(reply.status, 408 | 429 | 500 | 502..) => {
                    (reply.describe(), reply.pause)
                }
                Ok(reply) => return Ok(reply),
                Err(fault) => (fault, None),
            };
            attempts += 1;
            if attempts > self.options.retries {
                return Err(Failure::Fatal(self.give_up(&fault)));
            }
            thread::sleep(pause.unwrap_or_default().max(backoff).min(LONGEST_PAUSE));
            backoff = backoff.saturating_mul(2);
        }
    }

    pub(crate) fn give_up(&self, fault: &str) -> String {
        format!(
            "{} keeps failing ({fault}); check the server, and run the same command to go on",
            self.name()
        )
    }

    fn attempt(&self, request: RequestBuilder) -> Result<Reply, String> {
        let request = self
            .options
            .key
            .iter()
            .fold(request, RequestBuilder::bearer_auth);
        let response = request
            .send()
            .map_err(|error| cause(&error.without_url()))?;
        let pause = response.headers().get(RETRY_AFTER).and_then(|seconds| {
            Duration::try_from_secs_f64(seconds.to_str().ok()?.parse().ok()?).ok()
        });
        let (status, mut body) = (response.status().as_u16(), Vec::new());
        if response
            .take(MAX_RESPONSE_BYTES + 1)
            .read_to_end(&mut body)
            .map_err(|error| cause(&error))? as u64
            > MAX_RESPONSE_BYTES
        {
            return Err(format!(
                "its answer is over {} MiB",
                MAX_RESPONSE_BYTES >> 20
            ));
        }
        Ok(Reply {
            status,
            pause,
            body: String::from_utf8_lossy(&body).into(),
        })
    }
}

impl Reply {
    fn describe(&self) -> String {
        let body = Json::parse(&self.body).unwrap_or(Json::Null);
        let error = body
            .get("detail")
            .or(body.get("error"))
            .map(|error| error.get("message").unwrap_or(error));
        let text = error
            .and_then(Json::as_str)
            .unwrap_or(&self.body)
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c });
        format!(
            "the server answered {}: {}",
            self.status,
            String::from_iter(text.take(300))
        )
    }
}

/// The innermost error says the most.
fn cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}
