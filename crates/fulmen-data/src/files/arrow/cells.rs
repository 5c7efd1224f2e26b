//! Converts the cells of Arrow's arrays to JSON values.

use arrow_array::cast::AsArray;
use arrow_array::timezone::Tz;
use arrow_array::types::{
    ArrowPrimitiveType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, DecimalType,
    DurationMicrosecondType, DurationMillisecondType, DurationNanosecondType, DurationSecondType,
    Float16Type, Float32Type, Float64Type,
};
use arrow_array::{
    Array, StructArray, downcast_dictionary_array, downcast_integer_array, downcast_temporal_array,
};
use arrow_schema::{DataType, TimeUnit};
use chrono::Offset;
use fulmen_decision::json::{Json, JsonStyle, MAX_VALUES, Object};
use half::f16;

use super::metadata::Feature;
use crate::files::error::CellError;
use crate::files::limits::MAX_RECORD_BYTES;
use crate::files::spelling;

/// Reads the cells of one row. It counts what they hold, because a small file can repeat a large
/// value any number of times.
#[derive(Default)]
pub(super) struct CellReader {
    values: usize,
    bytes: usize,
}

impl CellReader {
    pub fn read(
        &mut self,
        array: &dyn Array,
        index: usize,
        feature: &Feature,
    ) -> Result<Json, CellError> {
        self.values += 1;
        self.count_bytes(0)?;
        if array.is_null(index) || matches!(feature, Feature::Opaque(_)) {
            return Ok(Json::Null);
        }
        let items = match array.data_type() {
            DataType::List(_) => array.as_list::<i32>().value(index),
            DataType::LargeList(_) => array.as_list::<i64>().value(index),
            DataType::ListView(_) => array.as_list_view::<i32>().value(index),
            DataType::LargeListView(_) => array.as_list_view::<i64>().value(index),
            DataType::FixedSizeList(..) => array.as_fixed_size_list().value(index),
            DataType::Struct(_) => return self.read_struct(array.as_struct(), index, feature),
            DataType::Map(..) => return self.read_map(&array.as_map().value(index)),
            DataType::Dictionary(..) => return self.read_category(array, index, feature),
            _ => return apply_feature(self.read_scalar(array, index)?, feature),
        };
        let items = (0..items.len()).map(|item| self.read(&items, item, feature));
        Ok(Json::Array(items.collect::<Result<_, _>>()?))
    }

    fn count_bytes(&mut self, count: usize) -> Result<(), CellError> {
        self.bytes += count;
        if self.bytes > MAX_RECORD_BYTES || self.values > MAX_VALUES {
            return Err(CellError::TooLarge);
        }
        Ok(())
    }

    fn read_struct(
        &mut self,
        array: &StructArray,
        index: usize,
        feature: &Feature,
    ) -> Result<Json, CellError> {
        let mut entries = Object::new();
        for (field, column) in array.fields().iter().zip(array.columns()) {
            self.count_bytes(field.name().len())?;
            let value = self.read(column, index, feature.field(field.name()))?;
            entries.insert(field.name().clone(), value);
        }
        Ok(spelling::object_or_image(entries))
    }

    fn read_map(&mut self, pairs: &StructArray) -> Result<Json, CellError> {
        let mut entries = Object::new();
        for pair in 0..pairs.len() {
            let key = self.read(pairs.column(0), pair, &Feature::Plain)?;
            let value = self.read(pairs.column(1), pair, &Feature::Plain)?;
            entries.insert(key.to_text(JsonStyle::Compact), value);
        }
        Ok(Json::Object(entries))
    }

    /// Reads a cell that is an index into a dictionary, as those of pandas' categories are.
    fn read_category(
        &mut self,
        array: &dyn Array,
        index: usize,
        feature: &Feature,
    ) -> Result<Json, CellError> {
        let key = downcast_dictionary_array!(
            array => array.key(index),
            other => return Err(unsupported(other))
        );
        match key {
            Some(key) => self.read(array.as_any_dictionary().values(), key, feature),
            None => Ok(Json::Null),
        }
    }

    fn read_scalar(&mut self, array: &dyn Array, index: usize) -> Result<Json, CellError> {
        Ok(match array.data_type() {
            DataType::Null => Json::Null,
            DataType::Boolean => Json::Bool(array.as_boolean().value(index)),
            DataType::Utf8 => self.text(array.as_string::<i32>().value(index))?,
            DataType::LargeUtf8 => self.text(array.as_string::<i64>().value(index))?,
            DataType::Utf8View => self.text(array.as_string_view().value(index))?,
            DataType::Binary => self.binary(array.as_binary::<i32>().value(index))?,
            DataType::LargeBinary => self.binary(array.as_binary::<i64>().value(index))?,
            DataType::BinaryView => self.binary(array.as_binary_view().value(index))?,
            DataType::FixedSizeBinary(_) => {
                self.binary(array.as_fixed_size_binary().value(index))?
            }
            DataType::Float16 => float16(primitive::<Float16Type>(array, index)),
            DataType::Float32 => float32(primitive::<Float32Type>(array, index)),
            DataType::Float64 => spelling::float(primitive::<Float64Type>(array, index)),
            DataType::Decimal32(..) => decimal::<Decimal32Type>(array, index),
            DataType::Decimal64(..) => decimal::<Decimal64Type>(array, index),
            DataType::Decimal128(..) => decimal::<Decimal128Type>(array, index),
            DataType::Decimal256(..) => decimal::<Decimal256Type>(array, index),
            DataType::Date32
            | DataType::Date64
            | DataType::Time32(_)
            | DataType::Time64(_)
            | DataType::Timestamp(..) => {
                Json::String(date_or_time(array, index).ok_or(CellError::TimeOutOfRange)?)
            }
            DataType::Duration(unit) => Json::String(duration(array, index, *unit)),
            _ => downcast_integer_array!(
                array => Json::Integer(array.value(index).to_string()),
                other => return Err(unsupported(other))
            ),
        })
    }

    fn text(&mut self, text: &str) -> Result<Json, CellError> {
        self.count_bytes(text.len())?;
        Ok(Json::String(text.to_owned()))
    }

    fn binary(&mut self, bytes: &[u8]) -> Result<Json, CellError> {
        self.count_bytes(bytes.len())?;
        Ok(Json::String(spelling::binary(bytes)))
    }
}

fn unsupported(data_type: &DataType) -> CellError {
    CellError::UnsupportedType(data_type.to_string())
}

fn apply_feature(value: Json, feature: &Feature) -> Result<Json, CellError> {
    match (feature, value) {
        // This is how `datasets` marks a row without a label, as in a published test split.
        (Feature::ClassLabel(_), Json::Integer(class)) if class == "-1" => Ok(Json::Null),
        (Feature::ClassLabel(names), Json::Integer(class)) => {
            match class.parse().ok().and_then(|index: usize| names.get(index)) {
                Some(name) => Ok(Json::String(name.clone())),
                None => Err(CellError::UnknownClass {
                    class,
                    class_count: names.len(),
                }),
            }
        }
        (Feature::Period(period), Json::Integer(ordinal)) => {
            let text = ordinal.parse().ok().and_then(|count| period.spell(count));
            text.map(Json::String).ok_or(CellError::TimeOutOfRange)
        }
        (Feature::Json, Json::String(text)) => Ok(Json::parse(&text).unwrap_or(Json::String(text))),
        (_, value) => Ok(value),
    }
}

fn primitive<T: ArrowPrimitiveType>(array: &dyn Array, index: usize) -> T::Native {
    array.as_primitive::<T>().value(index)
}

/// The shortest decimal that is this `f32`. Widening 49.2 would give 49.20000076293945.
fn float32(number: f32) -> Json {
    spelling::float(number.to_string().parse().expect("a float's text parses"))
}

/// The shortest decimal that is this `f16`. Five digits tell any two of them apart.
fn float16(number: f16) -> Json {
    let exact = number.to_f64();
    let shortest = (1..=5)
        .map(|digits| spelling::round_to_digits(exact, digits))
        .find(|&rounded| f16::from_f64(rounded) == number);
    spelling::float(shortest.unwrap_or(exact))
}

/// A decimal with a fraction is text, so that it keeps every digit, as in `19.90`.
fn decimal<T: DecimalType>(array: &dyn Array, index: usize) -> Json {
    let array = array.as_primitive::<T>();
    let digits = array.value_as_string(index);
    if array.scale() == 0 {
        Json::Integer(digits)
    } else {
        Json::String(digits)
    }
}

fn date_or_time(array: &dyn Array, index: usize) -> Option<String> {
    match array.data_type() {
        DataType::Time32(_) | DataType::Time64(_) => {
            let time = downcast_temporal_array!(array => array.value_as_time(index), _ => None);
            Some(time?.to_string())
        }
        DataType::Timestamp(_, Some(zone)) => {
            // Fulmen has no database of time zones, so a named zone gives the same instant in UTC.
            let zone: Tz = zone.parse().or_else(|_| "+00:00".parse()).ok()?;
            let instant = downcast_temporal_array!(
                array => array.value_as_datetime_with_tz(index, zone),
                _ => None
            )?;
            spelling::zoned_date_time(instant.naive_utc(), instant.offset().fix())
        }
        _ => downcast_temporal_array!(array => array.value_as_datetime(index), _ => None)
            .map(spelling::date_time),
    }
}

fn duration(array: &dyn Array, index: usize, unit: TimeUnit) -> String {
    let (count, unit_nanoseconds) = match unit {
        TimeUnit::Second => (primitive::<DurationSecondType>(array, index), 1_000_000_000),
        TimeUnit::Millisecond => (
            primitive::<DurationMillisecondType>(array, index),
            1_000_000,
        ),
        TimeUnit::Microsecond => (primitive::<DurationMicrosecondType>(array, index), 1000),
        TimeUnit::Nanosecond => (primitive::<DurationNanosecondType>(array, index), 1),
    };
    spelling::duration(i128::from(count) * unit_nanoseconds)
}
