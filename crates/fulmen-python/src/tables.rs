//! Moves tables and their cells between Python and the files that the library reads and writes.

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatchReader;
use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;
use fulmen_data::host;
use parquet::errors::ParquetError;
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyString};

use crate::failure::{with_message, without_gil};

pub fn add_functions(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(spell_timestamp, module)?)?;
    module.add_function(wrap_pyfunction!(spell_duration, module)?)?;
    module.add_function(wrap_pyfunction!(write_table, module)?)?;
    module.add_function(wrap_pyfunction!(read_predictions, module)?)
}

/// Spells a time since 1970 as a table's cell is spelled.
#[pyfunction]
fn spell_timestamp(microseconds: i64, offset_seconds: Option<i32>) -> PyResult<String> {
    host::spell_timestamp(microseconds, offset_seconds)
        .ok_or_else(|| PyValueError::new_err("a time is out of range"))
}

/// Spells a duration as a table's cell is spelled.
#[pyfunction]
fn spell_duration(nanoseconds: i128) -> String {
    host::spell_duration(nanoseconds)
}

/// Writes what a table's `__arrow_c_stream__` returned to an Arrow file, with its metadata.
#[pyfunction]
fn write_table(py: Python<'_>, capsule: &Bound<'_, PyCapsule>, path: PathBuf) -> PyResult<()> {
    let stream = take_stream(capsule)?;
    without_gil(py, || {
        write_stream(stream, &path).map_err(|error| {
            with_message(format!(
                "cannot copy the table to a temporary file: {error}"
            ))
        })
    })
}

#[allow(unsafe_code)]
fn take_stream(capsule: &Bound<'_, PyCapsule>) -> PyResult<FFI_ArrowArrayStream> {
    let pointer = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
    // SAFETY: by Arrow's PyCapsule interface, a capsule of this name points to a valid stream, which
    // its consumer moves out. `from_raw` leaves a released stream for the capsule's destructor.
    Ok(unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) })
}

fn write_stream(stream: FFI_ArrowArrayStream, path: &Path) -> Result<(), ArrowError> {
    let batches = RecordBatchStreamReader::try_new(stream)?;
    let mut writer = StreamWriter::try_new_buffered(File::create(path)?, &batches.schema())?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.finish()?;
    writer.flush()
}

/// Reads a Parquet file that `predict` wrote, as one dict for each row.
#[pyfunction]
fn read_predictions(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let unreadable =
        |error: ParquetError| with_message(format!("cannot read the answers: {error}"));
    let mut predictions = Vec::new();
    for row in SerializedFileReader::new(File::open(path)?).map_err(unreadable)? {
        py.check_signals()?;
        let prediction = PyDict::new(py);
        for (column, cell) in row.map_err(unreadable)?.into_columns() {
            // All rows then share one string for each column's name.
            let key = PyString::intern(py, &column);
            match cell {
                Field::Bool(flag) => prediction.set_item(key, flag)?,
                Field::Long(integer) => prediction.set_item(key, integer)?,
                Field::Double(number) => prediction.set_item(key, number)?,
                Field::Str(text) => prediction.set_item(key, text)?,
                Field::Null => prediction.set_item(key, py.None())?,
                other => return Err(with_message(format!("{column} has the odd cell {other}"))),
            }
        }
        predictions.push(prediction);
    }
    Ok(predictions)
}
