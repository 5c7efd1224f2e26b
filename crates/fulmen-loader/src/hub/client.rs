//! The HTTP requests for one repository: its commit, its listing, and its files.

use std::io::Read;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, LINK, RANGE};
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{HubError, RequestError};
use super::id::HubId;
use super::listing::{ListedFile, Listing, is_git_hash};
use super::retries::{Patience, Retries, asked_wait};
use super::settings;

const USER_AGENT: &str = concat!("fulmen/", env!("CARGO_PKG_VERSION"));
const MAX_PAGE_BYTES: u64 = 32 << 20;
/// The hub puts 1,000 entries on a page.
const MAX_PAGES: usize = 200;
/// An error quotes at most this many characters of the hub's explanation.
const MAX_QUOTED_CHARS: usize = 300;

/// A file or folder, as the hub's `tree` route describes it.
#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LfsObject>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LfsObject {
    oid: String,
    size: u64,
}

impl TreeEntry {
    fn to_listed_file(&self) -> ListedFile {
        let lfs_size = self.lfs.as_ref().map(|lfs| lfs.size);
        ListedFile {
            size: lfs_size.unwrap_or(self.size),
            blob_id: self.oid.clone(),
            lfs_sha256: self.lfs.as_ref().map(|lfs| lfs.oid.clone()),
            lfs_size,
            xet_hash: self.xet_hash.clone(),
        }
    }
}

/// One answer of the hub's API.
struct Page<T> {
    content: T,
    /// The query that asks for the next page, if there is one.
    next_query: Option<String>,
}

/// A client for one repository.
pub struct HubClient<'a> {
    id: &'a HubId<'a>,
    http: Client,
    endpoint: Url,
    token: Option<String>,
}

impl<'a> HubClient<'a> {
    pub fn new(id: &'a HubId<'a>) -> Result<Self, HubError> {
        let endpoint = Url::parse(&settings::endpoint())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(HubError::InvalidEndpoint)?;
        // The hub redirects to its storage, and reqwest leaves the token out for another host.
        let http = Client::builder()
            .user_agent(USER_AGENT)
            .timeout(settings::download_timeout())
            .build()
            .map_err(RequestError::Unreachable)?;
        Ok(Self {
            id,
            http,
            endpoint,
            token: settings::token(),
        })
    }

    /// The commit that a branch or tag has now.
    pub fn resolve(&self, revision: &str, patience: Patience) -> Result<String, RequestError> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let url = self.api_url("revision", revision);
        let page: Page<Revision> = self.get_page(&url, revision, patience)?;
        let commit = page.content.sha;
        if !is_git_hash(&commit) {
            return Err(RequestError::NotAHub);
        }
        Ok(commit)
    }

    /// Lists the files of `commit`.
    pub fn list(&self, commit: &str, patience: Patience) -> Result<Listing, RequestError> {
        let mut url = self.api_url("tree", commit);
        url.set_query(Some("recursive=true&expand=false"));
        let mut listing = Listing::new();
        for _ in 0..MAX_PAGES {
            let page: Page<Vec<TreeEntry>> = self.get_page(&url, commit, patience)?;
            for entry in page.content.iter().filter(|entry| entry.kind == "file") {
                listing.insert(entry.path.clone(), entry.to_listed_file());
            }
            // Only the link's query is used, because a mirror passes on links to the hub itself.
            match page.next_query {
                Some(query) => url.set_query(Some(&query)),
                None => return Ok(listing),
            }
        }
        Err(RequestError::TooManyFiles { pages: MAX_PAGES })
    }

    /// Asks once for the file `name` of `commit`, from the byte `start` on.
    pub fn get_file(&self, commit: &str, name: &str, start: u64) -> Result<Response, RequestError> {
        let route = [self.id.owner, self.id.name, "resolve", commit];
        let url = self.url(route.into_iter().chain(name.split('/')));
        // Sizes and ranges count the bytes of the file itself, so it must not be compressed.
        let mut request = self.http.get(url).header(ACCEPT_ENCODING, "identity");
        if start > 0 {
            request = request.header(RANGE, format!("bytes={start}-"));
        }
        let response = self.send(request, settings::download_timeout())?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            StatusCode::NOT_FOUND => Err(RequestError::NoFile),
            _ => Err(self.refusal(&response, commit)),
        }
    }

    fn api_url(&self, route: &str, revision: &str) -> Url {
        self.url([
            "api",
            "models",
            self.id.owner,
            self.id.name,
            route,
            revision,
        ])
    }

    /// The endpoint with `segments` added to its path, each of them percent-encoded.
    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(segments);
        url
    }

    fn get_page<T: DeserializeOwned>(
        &self,
        url: &Url,
        revision: &str,
        patience: Patience,
    ) -> Result<Page<T>, RequestError> {
        let mut retries = Retries::new(patience);
        loop {
            match self.get_page_once(url, revision) {
                // The timeout is how long the user is willing to wait in all.
                Err(error @ RequestError::Timeout { .. }) => return Err(error),
                Err(error) => retries.wait_after(error)?,
                Ok(page) => return Ok(page),
            }
        }
    }

    fn get_page_once<T: DeserializeOwned>(
        &self,
        url: &Url,
        revision: &str,
    ) -> Result<Page<T>, RequestError> {
        let timeout = settings::listing_timeout();
        let response = self.send(self.http.get(url.clone()).timeout(timeout), timeout)?;
        if response.status() != StatusCode::OK {
            return Err(self.refusal(&response, revision));
        }
        let links = response.headers().get_all(LINK);
        let next_query = links
            .iter()
            .find_map(|link| next_query(link.to_str().ok()?));
        let mut body = Vec::new();
        let read = response.take(MAX_PAGE_BYTES).read_to_end(&mut body);
        read.map_err(RequestError::Broken)?;
        Ok(Page {
            content: serde_json::from_slice(&body).map_err(|_| RequestError::NotAHub)?,
            next_query,
        })
    }

    /// Sends `request` with the user's token. `timeout` is the one that applies to it.
    fn send(
        &self,
        mut request: RequestBuilder,
        timeout: Duration,
    ) -> Result<Response, RequestError> {
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        request.send().map_err(|error| {
            if error.is_timeout() {
                let seconds = timeout.as_secs();
                RequestError::Timeout { seconds }
            } else if error.is_builder() {
                RequestError::InvalidToken
            } else {
                // The URL may hold a password, or the signature of a link to the hub's storage.
                RequestError::Unreachable(error.without_url())
            }
        })
    }

    /// What an unsuccessful response means. The hub explains itself in two headers.
    fn refusal(&self, response: &Response, revision: &str) -> RequestError {
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let message = header("x-error-message");
        let status = response.status();
        let has_token = self.token.is_some();
        match (status.as_u16(), header("x-error-code")) {
            (401, _) if message.is_some_and(|text| text.starts_with("Invalid credentials")) => {
                RequestError::InvalidToken
            }
            (_, Some("GatedRepo")) => RequestError::Gated { has_token },
            (_, Some("RevisionNotFound")) => RequestError::NoRevision(revision.into()),
            // Without a token, the hub does not tell a missing repository from a private one.
            (401 | 404, _) => RequestError::NoRepository,
            (code, _) => {
                let explanation = message.or(status.canonical_reason()).unwrap_or_default();
                let explanation: String = explanation.chars().take(MAX_QUOTED_CHARS).collect();
                let answer = format!("{code} {explanation}");
                match code {
                    403 => RequestError::Forbidden { answer },
                    408 | 429 | 500.. => RequestError::Busy {
                        answer,
                        wait: asked_wait(status, response.headers()),
                    },
                    _ => RequestError::UnexpectedStatus { answer },
                }
            }
        }
    }
}

/// The query of the URL that a `Link` header calls `next`.
fn next_query(header: &str) -> Option<String> {
    header.split('<').find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        let (_, query) = url.split_once('?')?;
        let is_next = parameters.replace('"', "").contains("rel=next");
        is_next.then(|| query.to_owned())
    })
}
