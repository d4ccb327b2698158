//! Declares each setting once: its type, default, range and description.

use serde_json::Value;

/// A key that has an effect.
#[derive(Debug, Clone)]
pub struct Field {
    /// Dotted, from the root of the settings.
    pub key: String,
    pub doc: String,
    /// The values that the key accepts, in words.
    pub expects: String,
    pub range: Option<Range>,
    /// Turns what a user wrote into the form that the field deserialises from.
    pub read: fn(&Value) -> Option<Value>,
}

impl Field {
    /// Whether its value is a mapping whose keys are the user's own.
    pub fn is_free_form(&self) -> bool {
        (self.read)(&Value::Object(Default::default())).is_some()
    }

    /// Whether the key is a resource hint, which never changes what is learned.
    pub fn is_hint(&self) -> bool {
        self.doc.starts_with("Hint:")
    }

    /// The values that the key accepts, with their range.
    pub fn values(&self) -> String {
        match self.range {
            Some(range) => format!("{} {}", self.expects, range.words()),
            None => self.expects.clone(),
        }
    }
}

/// A leaf or a section of the settings.
pub trait Setting {
    /// Appends the fields at and below `key`, in declaration order.
    fn describe(key: String, doc: &str, range: Option<Range>, fields: &mut Vec<Field>);
}

/// The numbers that a field allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Range {
    Positive,
    NonNegative,
    AboveOne,
    Fraction,
    PositiveFraction,
    BelowOne,
}

impl Range {
    pub fn contains(self, x: f64) -> bool {
        match self {
            Self::Positive => x > 0.0,
            Self::NonNegative => x >= 0.0,
            Self::AboveOne => x > 1.0,
            Self::Fraction => (0.0..=1.0).contains(&x),
            Self::PositiveFraction => x > 0.0 && x <= 1.0,
            Self::BelowOne => (0.0..1.0).contains(&x),
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Positive => "above 0",
            Self::NonNegative => "of 0 or more",
            Self::AboveOne => "above 1",
            Self::Fraction => "from 0 to 1",
            Self::PositiveFraction => "above 0 and at most 1",
            Self::BelowOne => "of 0 or more and below 1",
        }
    }
}

/// Declares sections as `name: Type = default => Range,`. The default and the range are optional.
macro_rules! settings {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident {$(
            $(#[doc = $doc:literal])*
            $field:ident: $type:ty $(= $default:expr)? $(=> $range:ident)?,
        )*}
    )*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[doc = $doc])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: settings!(@first $($default,)? Default::default()),)* }
            }
        }

        impl $crate::schema::Setting for $name {
            fn describe(
                key: String,
                _: &str,
                _: Option<$crate::schema::Range>,
                fields: &mut Vec<$crate::schema::Field>,
            ) {
                $(<$type as $crate::schema::Setting>::describe(
                    $crate::schema::join(&key, stringify!($field).trim_start_matches("r#").trim_start_matches("r#")),
                    concat!($($doc),*),
                    settings!(@first $(Some($crate::schema::Range::$range),)? None),
                    fields,
                );)*
            }
        }
    )*};
    (@first $first:expr $(, $fallback:expr)?) => { $first };
}

/// The dotted key of `name` in `section`. Either may be empty.
pub fn join(section: &str, name: &str) -> String {
    let dot = if section.is_empty() || name.is_empty() { "" } else { "." };
    format!("{section}{dot}{name}")
}

/// The rest of `key`, if it is `section` itself or lies inside it.
pub fn within<'a>(section: &str, key: &'a str) -> Option<&'a str> {
    match key.strip_prefix(section)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    }
}

/// The value at a dotted path. Numbers index lists.
pub fn pick<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    path.split_terminator('.').try_fold(value, |value, name| match value {
        Value::Array(items) => items.get(name.parse::<usize>().ok()?),
        _ => value.get(name),
    })
}

/// The place at a dotted path, which is made if it is not there. Numbers index lists.
pub fn place<'a>(value: &'a mut Value, path: &str) -> &'a mut Value {
    path.split_terminator('.').fold(value, |value, name| {
        if let Some(index) = name.parse::<usize>().ok().filter(|&it| value.get(it).is_some()) {
            return &mut value[index];
        }
        if !value.is_object() {
            *value = Value::Null;
        }
        &mut value[name]
    })
}

/// Takes the value at a dotted path out of its mapping.
pub fn remove(value: &mut Value, path: &str) {
    let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
    if pick(value, parent).is_some_and(Value::is_object)
        && let Value::Object(map) = place(value, parent)
    {
        map.shift_remove(name);
    }
}
