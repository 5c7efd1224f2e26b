//! A run's metrics as a TensorBoard event file.
//!
//! TensorBoard calls each folder with an event file a run. While it is open, it keeps what it has
//! read of a run, even if that file is replaced, and forgets a run only when its folder is gone. So
//! each event file gets a folder with a new name, and holds the whole history. The folder of the
//! file before it is deleted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fulmen_calibrate::Metrics;
use fulmen_formats::{FormatError, IoContext, write_atomically};
use prost::Message;

use crate::history::{StepMetrics, TrainingEvent, ValidationMetrics};

/// The name of an event file's folder is this, and then the Unix time in milliseconds.
const FOLDER_PREFIX: &str = "tensorboard-";
/// TensorBoard reads every file that has "tfevents" in its name.
const EVENT_FILE: &str = "events.out.tfevents.fulmen";
const FILE_VERSION: &str = "brain.Event:2";

/// The fields that are needed of `Event` in TensorBoard's `event.proto`.
#[derive(Message)]
struct Event {
    /// The Unix time in seconds.
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

/// `Summary` in TensorBoard's `summary.proto`.
#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

/// The fields that are needed of `Summary.Value`.
#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    name: String,
    /// Protobuf would leave out a 0 in a field that is not optional.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// The event file of a run that is still training.
pub struct LiveEventFile {
    path: PathBuf,
    file: File,
}

impl LiveEventFile {
    /// Starts an event file under `folder`, in place of any earlier ones.
    pub fn replace_in(folder: &Path) -> Result<Self, FormatError> {
        remove_event_files(folder)?;
        let path = create_event_folder(folder)?.join(EVENT_FILE);
        let mut file = File::create(&path).writing(&path)?;
        file.write_all(&encode_header()).writing(&path)?;
        Ok(Self { path, file })
    }

    pub fn append(&mut self, events: &[TrainingEvent]) -> Result<(), FormatError> {
        let records = encode_events(events);
        self.file.write_all(&records).writing(&self.path)
    }
}

/// Writes the event file of a finished run under `folder`.
pub fn write_event_file(folder: &Path, events: &[TrainingEvent]) -> Result<(), FormatError> {
    let path = create_event_folder(folder)?.join(EVENT_FILE);
    write_atomically(&path, |out| {
        out.write_all(&encode_header())?;
        out.write_all(&encode_events(events))
    })
}

/// The paths, relative to `folder`, at which training has put event files. After a kill, a path's
/// folder may be empty.
pub fn event_files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let time = name.strip_prefix(FOLDER_PREFIX);
        let has_our_name = time.is_some_and(|time| time.parse::<u64>().is_ok());
        if has_our_name && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.push(Path::new(&name).join(EVENT_FILE));
        }
    }
    files
}

/// Deletes the event files that training has put under `folder`, and their folders.
pub fn remove_event_files(folder: &Path) -> Result<(), FormatError> {
    for file in event_files_in(folder) {
        let mut path = folder.join(file);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => outcome.writing(&path)?,
        }
        path.pop();
        // This fails on a folder that holds a file of the user's, and that folder stays.
        let _ = fs::remove_dir(&path);
    }
    Ok(())
}

fn create_event_folder(parent: &Path) -> Result<PathBuf, FormatError> {
    let folder = parent.join(format!("{FOLDER_PREFIX}{}", unix_time().as_millis()));
    fs::create_dir_all(&folder).writing(&folder)?;
    Ok(folder)
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn encode_header() -> Vec<u8> {
    encode_record(&Event {
        wall_time: unix_time().as_secs_f64(),
        step: 0,
        file_version: Some(FILE_VERSION.into()),
        summary: None,
    })
}

/// Encodes events of which the last has just happened. A history has no times of day, so the times
/// of the others are counted back by the steps' durations.
fn encode_events(events: &[TrainingEvent]) -> Vec<u8> {
    let total_seconds: f64 = events.iter().map(step_seconds).sum();
    let mut wall_time = unix_time().as_secs_f64() - total_seconds;
    let mut records = Vec::new();
    for event in events {
        wall_time += step_seconds(event);
        let (step, values) = match event {
            TrainingEvent::Step(metrics) => (metrics.step, step_scalars(metrics)),
            TrainingEvent::Validation(metrics) => (metrics.step, validation_scalars(metrics)),
        };
        records.extend(encode_record(&Event {
            wall_time,
            step: step as i64,
            file_version: None,
            summary: Some(Summary { values }),
        }));
    }
    records
}

fn step_seconds(event: &TrainingEvent) -> f64 {
    match event {
        TrainingEvent::Step(metrics) => metrics.seconds,
        TrainingEvent::Validation(_) => 0.0,
    }
}

fn step_scalars(step: &StepMetrics) -> Vec<Scalar> {
    let per_second = |count: usize| count as f64 / step.seconds;
    vec![
        scalar("train", "loss", f64::from(step.loss)),
        scalar("train", "learning_rate", step.learning_rate),
        scalar("train", "gradient_norm", f64::from(step.gradient_norm)),
        scalar("train", "epoch", step.epoch as f64),
        scalar("speed", "questions_per_second", per_second(step.questions)),
        scalar("speed", "tokens_per_second", per_second(step.tokens)),
    ]
}

fn validation_scalars(validation: &ValidationMetrics) -> Vec<Scalar> {
    let mut scalars = metric_scalars("validation", &validation.overall);
    for (kind, metrics) in &validation.by_type {
        let group = format!("validation_{}", kind.name());
        scalars.extend(metric_scalars(&group, metrics));
    }
    scalars
}

fn metric_scalars(group: &str, metrics: &Metrics) -> Vec<Scalar> {
    vec![
        scalar(group, "accuracy", metrics.accuracy),
        scalar(group, "nll", metrics.nll),
        scalar(group, "brier", metrics.brier),
        scalar(group, "ece", metrics.ece),
    ]
}

/// TensorBoard shows the charts of one `group` under one heading.
fn scalar(group: &str, name: &str, value: f64) -> Scalar {
    Scalar {
        name: format!("{group}/{name}"),
        simple_value: Some(value as f32),
    }
}

/// Frames an event as a TFRecord: its length and then its bytes, each followed by a checksum.
fn encode_record(event: &Event) -> Vec<u8> {
    let payload = event.encode_to_vec();
    let length = (payload.len() as u64).to_le_bytes();
    let mut record = Vec::new();
    for part in [length.as_slice(), payload.as_slice()] {
        record.extend_from_slice(part);
        record.extend_from_slice(&masked_checksum(part).to_le_bytes());
    }
    record
}

/// TFRecord's checksum, which is a CRC-32C that is rotated and offset.
fn masked_checksum(bytes: &[u8]) -> u32 {
    const MASK_OFFSET: u32 = 0xa282_ead8;

    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(MASK_OFFSET)
}
