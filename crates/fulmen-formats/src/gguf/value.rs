//! Metadata values, and typed access that names the key in its errors.

use indexmap::IndexMap;

use crate::error::MetadataKeyError;

/// A metadata value. Narrow integers are widened on reading.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    String(String),
    /// Values of one type, none of them an array.
    Array(Vec<Value>),
}

macro_rules! value_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(u32 => U32, i32 => I32, f32 => F32, bool => Bool, String => String, &str => String);

impl From<usize> for Value {
    /// Stores a size as `u32` if it fits, as llama.cpp expects.
    fn from(value: usize) -> Self {
        u32::try_from(value).map_or(Self::U64(value as u64), Self::U32)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(values: Vec<T>) -> Self {
        Self::Array(values.into_iter().map(Into::into).collect())
    }
}

/// A type that a metadata value can be read as.
pub trait FromValue: Sized {
    /// The type in words, for errors.
    const EXPECTED: &str;

    /// The value, if it has this type.
    fn from_value(value: &Value) -> Option<Self>;
}

impl FromValue for usize {
    const EXPECTED: &str = "a whole number";

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::U32(number) => number.try_into().ok(),
            Value::I32(number) => number.try_into().ok(),
            Value::U64(number) => number.try_into().ok(),
            Value::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }
}

impl FromValue for f64 {
    const EXPECTED: &str = "a real number";

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            // Going through the shortest decimal text makes a stored 0.8 come back as 0.8, where
            // a cast would give 0.800000012.
            Value::F32(number) => number.to_string().parse().ok(),
            Value::F64(number) => Some(number),
            _ => None,
        }
    }
}

impl FromValue for bool {
    const EXPECTED: &str = "a boolean";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Bool(flag) = value {
            Some(*flag)
        } else {
            None
        }
    }
}

impl FromValue for String {
    const EXPECTED: &str = "a string";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::String(text) = value {
            Some(text.clone())
        } else {
            None
        }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    const EXPECTED: &str = "an array of the usual type";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Array(values) = value {
            values.iter().map(T::from_value).collect()
        } else {
            None
        }
    }
}

/// A file's metadata, in stored order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub IndexMap<String, Value>);

impl Metadata {
    /// Adds or replaces a key.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// The value of `key` if it is present. A value of another type is an error.
    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, MetadataKeyError> {
        let Some(value) = self.0.get(key) else {
            return Ok(None);
        };
        match T::from_value(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(MetadataKeyError::WrongType {
                key: key.into(),
                expected: T::EXPECTED,
            }),
        }
    }

    /// The value of `key`, which must be present and of type `T`.
    pub fn get<T: FromValue>(&self, key: &str) -> Result<T, MetadataKeyError> {
        self.optional(key)?
            .ok_or_else(|| MetadataKeyError::Missing { key: key.into() })
    }
}
