//! Decides whether a failed request is made again, and waits before it is.

use std::thread;
use std::time::{Duration, SystemTime};

use fulmen_formats::retry_after;
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::error::RequestError;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// A wait of at least this length is announced.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(1);

/// How hard to try.
#[derive(Clone, Copy)]
pub enum Patience {
    /// The cache can stand in, so a failure costs little.
    Brief,
    Full,
}

impl Patience {
    fn retries(self) -> u32 {
        match self {
            Self::Brief => 1,
            Self::Full => 4,
        }
    }

    /// The longest wait that the hub may ask for. Its rate limits count over five minutes.
    fn longest_wait(self) -> Duration {
        match self {
            Self::Brief => Duration::from_secs(5),
            Self::Full => Duration::from_secs(600),
        }
    }
}

/// The failures in a row of one request.
pub struct Retries {
    patience: Patience,
    failures: u32,
}

impl Retries {
    pub fn new(patience: Patience) -> Self {
        Self {
            patience,
            failures: 0,
        }
    }

    /// Sleeps until the next attempt is due, or returns `error` if there is to be none.
    pub fn wait_after(&mut self, error: RequestError) -> Result<(), RequestError> {
        let asked = error.asked_wait().unwrap_or_default();
        if !error.is_transient()
            || self.failures == self.patience.retries()
            || asked > self.patience.longest_wait()
        {
            return Err(error);
        }
        if asked >= NOTICEABLE_WAIT {
            tracing::info!("waiting {} s, as the hub asks", asked.as_secs());
        }
        // The hub rounds its wait to seconds, so the backoff comes on top.
        thread::sleep(asked + FIRST_BACKOFF * 2u32.pow(self.failures));
        self.failures += 1;
        Ok(())
    }
}

/// How long a response asks the client to wait.
pub fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    if status == StatusCode::TOO_MANY_REQUESTS
        && let Some(wait) = header("ratelimit").and_then(time_to_reset)
    {
        return Some(wait);
    }
    retry_after::parse(header(RETRY_AFTER.as_str())?, SystemTime::now())
}

/// Reads a `RateLimit` header such as `"api";r=0;t=55`, in which `r` requests remain for the next
/// `t` seconds. Every response has the header, so only a quota that is used up counts.
fn time_to_reset(header: &str) -> Option<Duration> {
    let used_up = header.split(',').filter_map(|quota| {
        let parameter = |name: &str| {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            let (_, value) = pairs.find(|(key, _)| key.trim() == name)?;
            value.trim().parse::<u64>().ok()
        };
        parameter("t").filter(|_| parameter("r") == Some(0))
    });
    used_up.max().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quota_that_is_used_up_asks_for_a_wait() {
        for (header, seconds) in [
            (r#""api";r=0;t=55"#, Some(55)),
            (r#""resolvers" ; r = 0 ; t = 7"#, Some(7)),
            (r#""api";r=3;t=55"#, None),
            (r#""api";r=3;t=55, "pages";r=0;t=9"#, Some(9)),
            (r#""api";r=0;t=-1"#, None),
            ("", None),
        ] {
            assert_eq!(time_to_reset(header), seconds.map(Duration::from_secs));
        }
    }
}
