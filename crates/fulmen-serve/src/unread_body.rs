//! Reads and discards the rest of a body that the server has stopped reading.
//!
//! A refusal is sent at once, but most clients only look at it when they have finished sending. If
//! the server closed the connection instead, they would report that, and never the refusal's cause.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Frame, SizeHint};

const MAX_DISCARDED_BYTES: usize = 256 << 20;

/// Makes the request's body discard its rest when it is dropped.
pub fn discard_unread_body(request: Request) -> Request {
    request.map(|body| Body::new(DiscardedOnDrop(body)))
}

struct DiscardedOnDrop(Body);

impl HttpBody for DiscardedOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            // After its end or an error, a body has no rest.
            self.0 = Body::empty();
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for DiscardedOnDrop {
    fn drop(&mut self) {
        if self.0.is_end_stream() {
            return;
        }
        let mut rest = Limited::new(std::mem::take(&mut self.0), MAX_DISCARDED_BYTES);
        tokio::spawn(async move { while let Some(Ok(_)) = rest.frame().await {} });
    }
}
