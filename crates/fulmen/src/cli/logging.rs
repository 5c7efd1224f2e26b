//! Prints the `tracing` events of Fulmen's crates to standard error, one line for each.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use crate::cli::ranks;

/// Installs the process's subscriber. Events from other projects' crates are dropped.
pub fn install() {
    let printer = tracing_subscriber::fmt::layer()
        .event_format(PlainLine)
        .with_writer(std::io::stderr)
        // Reporting a failed write would panic when nobody reads standard error.
        .log_internal_errors(false);
    let subscriber = tracing_subscriber::registry()
        .with(Targets::new().with_target("fulmen", Level::INFO))
        .with(printer);
    tracing::subscriber::set_global_default(subscriber).expect("this is the first subscriber");
}

/// Formats an event as its message, after `error: ` or `notice: ` if its level calls for that.
struct PlainLine;

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = *event.metadata().level();
        // All ranks have the same things to say, unless one has to abort the job.
        if !ranks::current().is_root() && level != Level::ERROR {
            return Ok(());
        }
        match level {
            Level::ERROR => writer.write_str("error: ")?,
            Level::WARN => writer.write_str("notice: ")?,
            _ => {}
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
