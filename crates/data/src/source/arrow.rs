//! Arrow values as JSON, for the types that Parquet's own schema maps to.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrowPrimitiveType};
use arrow_schema::{DataType, TimeUnit};
use chrono::NaiveDateTime;
use ferl_media::data_uri;
use parquet::basic::{ConvertedType, LogicalType};
use parquet::schema::types::ColumnDescPtr;
use serde::ser::{Error, Serialize, SerializeMap, Serializer};
use serde_json::Value;

use crate::json;

/// What Parquet says of a column's values, and Arrow's type for them does not.
pub(super) enum Meaning {
    Plain,
    /// `datasets` and fastparquet store a column of mixed types so.
    Json,
    Uuid,
    /// The `bytes` of an `Image` or a `Video` of `datasets`.
    File,
    /// Other binary values that stand for an image or a video. Text among them is a path.
    FileOrText,
    /// The meanings of a struct's fields, a list's items or a map's entries.
    Parts(Vec<Meaning>),
}

impl Meaning {
    /// Takes from `leaves` the file's columns that make up a value of this type.
    pub fn of(
        kind: &DataType,
        leaves: &mut std::slice::Iter<ColumnDescPtr>,
        media_columns: &[&str],
    ) -> Self {
        match kind {
            DataType::Struct(fields) => Self::Parts(
                fields
                    .iter()
                    .map(|field| Self::of(field.data_type(), leaves, media_columns))
                    .collect(),
            ),
            DataType::List(item) | DataType::Map(item, _) => {
                Self::Parts(vec![Self::of(item.data_type(), leaves, media_columns)])
            }
            _ => leaves.next().map_or(Self::Plain, |leaf| Self::of_leaf(leaf, media_columns)),
        }
    }

    fn of_leaf(leaf: &ColumnDescPtr, media_columns: &[&str]) -> Self {
        // The fields in which a message's part holds its own file.
        let is_part = |name: &String| name == "image" || name == "video";
        match (leaf.logical_type_ref(), leaf.converted_type(), leaf.path().parts()) {
            (Some(LogicalType::Json), ..) | (_, ConvertedType::JSON, _) => Self::Json,
            (Some(LogicalType::Uuid), ..) => Self::Uuid,
            (.., names) if is_for_rewards(names) => Self::Plain,
            (.., [_, .., name]) if name == "bytes" => Self::File,
            (.., [column, ..]) if media_columns.contains(&column.as_str()) => Self::FileOrText,
            (.., names) if names.iter().any(is_part) => Self::FileOrText,
            _ => Self::Plain,
        }
    }

    fn part(&self, index: usize) -> &Self {
        match self {
            Self::Parts(parts) => &parts[index],
            _ => &Self::Plain,
        }
    }
}

/// Whether binary values at this path are a reward function's own data, and not files to show.
fn is_for_rewards(path: &[String]) -> bool {
    matches!(path, [column, field, ..]
        if column == "reward_model" || (column == "extra_info" && field != "tools_kwargs"))
}

/// The value of an array at an index.
#[derive(Clone, Copy)]
struct Cell<'a> {
    array: &'a dyn Array,
    index: usize,
    meaning: &'a Meaning,
    /// Whether it lies in a message, a tool call or a tool's schema. A column's structs all have
    /// the same fields, so null is how one lacks a field, and a template must not print that.
    /// Elsewhere nulls stay, so that a reward can read any field of any row.
    is_in_chat: bool,
}

/// A row of a batch, by its index. It is never taken for a message, whatever its columns are.
pub(super) struct Columns<'a>(pub &'a dyn Array, pub usize, pub &'a Meaning);

impl Serialize for Columns<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(array, index, meaning) = *self;
        out.collect_map(Cell { array, index, meaning, is_in_chat: false }.fields())
    }
}

impl<'a> Cell<'a> {
    /// Whether this struct has the fields of a message, a tool call or a tool's schema.
    fn is_chat(self) -> bool {
        let has = |name| self.array.as_struct().column_by_name(name).is_some();
        (has("role") && (has("content") || has("tool_calls")))
            || (has("name") && (has("arguments") || has("parameters")))
    }

    fn is_null(self) -> bool {
        self.array.is_null(self.index) || self.array.data_type().is_null()
    }

    /// A value inside this one.
    fn inner(self, array: &'a dyn Array, index: usize, meaning: &'a Meaning) -> Self {
        Self { array, index, meaning, ..self }
    }

    /// A struct's fields, by name.
    fn fields(self) -> impl Iterator<Item = (&'a String, Cell<'a>)> {
        let Self { array, index, meaning, .. } = self;
        let array = array.as_struct();
        let columns = array.columns().iter().enumerate();
        let cells =
            columns.map(move |(part, column)| self.inner(column, index, meaning.part(part)));
        array.fields().iter().map(|field| field.name()).zip(cells)
    }

    fn get<T: ArrowPrimitiveType>(self) -> T::Native {
        self.array.as_primitive::<T>().value(self.index)
    }

    /// The digits, as text: a float would round them.
    fn decimal<T: DecimalType>(self) -> String {
        self.array.as_primitive::<T>().value_as_string(self.index)
    }

    fn time<T: ArrowTemporalType>(self) -> Option<String>
    where
        i64: From<T::Native>,
    {
        Some(self.array.as_primitive::<T>().value_as_time(self.index)?.to_string())
    }

    fn instant<T: ArrowTimestampType>(self) -> Option<NaiveDateTime> {
        self.array.as_primitive::<T>().value_as_datetime(self.index)
    }

    /// The value as the key of an object.
    fn key(self) -> serde_json::Result<String> {
        Ok(match serde_json::to_value(self)? {
            Value::String(text) => text,
            other => other.to_string(),
        })
    }
}

impl Serialize for Cell<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        use {DataType::*, TimeUnit::*};
        let Self { array, index, meaning, .. } = *self;
        if self.is_null() {
            return out.serialize_none();
        }
        match array.data_type() {
            Boolean => array.as_boolean().value(index).serialize(out),
            Int8 => self.get::<Int8Type>().serialize(out),
            Int16 => self.get::<Int16Type>().serialize(out),
            Int32 => self.get::<Int32Type>().serialize(out),
            Int64 => self.get::<Int64Type>().serialize(out),
            UInt8 => self.get::<UInt8Type>().serialize(out),
            UInt16 => self.get::<UInt16Type>().serialize(out),
            UInt32 => self.get::<UInt32Type>().serialize(out),
            UInt64 => self.get::<UInt64Type>().serialize(out),
            Float16 => self.get::<Float16Type>().to_f64().serialize(out),
            Float32 => f64::from(self.get::<Float32Type>()).serialize(out),
            Float64 => self.get::<Float64Type>().serialize(out),
            Decimal32(..) => self.decimal::<Decimal32Type>().serialize(out),
            Decimal64(..) => self.decimal::<Decimal64Type>().serialize(out),
            Decimal128(..) => self.decimal::<Decimal128Type>().serialize(out),
            Decimal256(..) => self.decimal::<Decimal256Type>().serialize(out),
            Utf8 => {
                let text = array.as_string::<i32>().value(index);
                match matches!(meaning, Meaning::Json).then(|| json::parse(text.as_bytes())) {
                    Some(Ok(value)) => value.serialize(out),
                    _ => text.serialize(out),
                }
            }
            Binary => binary(array.as_binary::<i32>().value(index), meaning, out),
            FixedSizeBinary(16) if matches!(meaning, Meaning::Uuid) => {
                uuid(array.as_fixed_size_binary().value(index)).serialize(out)
            }
            FixedSizeBinary(_) => binary(array.as_fixed_size_binary().value(index), meaning, out),
            Date32 => {
                let date = array.as_primitive::<Date32Type>().value_as_date(index);
                date.map(|date| date.to_string()).serialize(out)
            }
            Time32(Millisecond) => self.time::<Time32MillisecondType>().serialize(out),
            Time64(Microsecond) => self.time::<Time64MicrosecondType>().serialize(out),
            Time64(Nanosecond) => self.time::<Time64NanosecondType>().serialize(out),
            Timestamp(unit, zone) => {
                let instant = match unit {
                    Second => self.instant::<TimestampSecondType>(),
                    Millisecond => self.instant::<TimestampMillisecondType>(),
                    Microsecond => self.instant::<TimestampMicrosecondType>(),
                    Nanosecond => self.instant::<TimestampNanosecondType>(),
                };
                let utc = if zone.is_some() { "+00:00" } else { "" };
                let text = instant.map(|at| format!("{}T{}{utc}", at.date(), at.time()));
                text.serialize(out)
            }
            List(_) => {
                let list = array.as_list::<i32>();
                let items = span(list.value_offsets(), index);
                out.collect_seq(items.map(|item| self.inner(list.values(), item, meaning.part(0))))
            }
            Struct(_) if self.is_in_chat || self.is_chat() => {
                let fields = Self { is_in_chat: true, ..*self }.fields();
                out.collect_map(fields.filter(|(_, cell)| !cell.is_null()))
            }
            Struct(_) => out.collect_map(self.fields()),
            Map(..) => {
                let (map, entries) = (array.as_map(), meaning.part(0));
                let mut object = out.serialize_map(None)?;
                for entry in span(map.value_offsets(), index) {
                    let key = self
                        .inner(map.keys(), entry, entries.part(0))
                        .key()
                        .map_err(S::Error::custom)?;
                    object
                        .serialize_entry(&key, &self.inner(map.values(), entry, entries.part(1)))?;
                }
                object.end()
            }
            other => Err(S::Error::custom(format!(
                "has a column of type {other}, which ferl does not read"
            ))),
        }
    }
}

fn span(offsets: &[i32], index: usize) -> std::ops::Range<usize> {
    offsets[index] as usize..offsets[index + 1] as usize
}

fn uuid(bytes: &[u8]) -> String {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-")
}

/// Some writers do not mark their strings as text.
fn binary<S: Serializer>(bytes: &[u8], meaning: &Meaning, out: S) -> Result<S::Ok, S::Error> {
    match (meaning, str::from_utf8(bytes)) {
        (Meaning::File, _) | (Meaning::FileOrText, Err(_)) => out.serialize_str(&data_uri(bytes)),
        (_, Ok(text)) => out.serialize_str(text),
        (_, Err(_)) => out.serialize_bytes(bytes),
    }
}
