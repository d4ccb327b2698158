//! How each type of field reads what users write.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::schema::{Field, Range, Setting};

/// A type that one key holds.
pub trait Leaf: Serialize + Sized {
    /// The values that the type accepts, in words for the manual and for errors.
    fn expects() -> String;

    fn read(value: &Value) -> Option<Self>;

    /// Whether verl uses this value for "none", where the field is optional.
    fn means_none(value: &Value) -> bool {
        value.as_str().is_some_and(|text| matches!(text, "None" | "none"))
    }
}

impl<T: Leaf> Setting for T {
    fn describe(key: String, doc: &str, range: Option<Range>, fields: &mut Vec<Field>) {
        fields.push(Field {
            key,
            doc: doc.trim().to_owned(),
            expects: T::expects(),
            range,
            read: |value| serde_json::to_value(T::read(value)?).ok(),
        });
    }
}

/// Declares closed choices as `Variant = "name" | "other name",`. The first is the default.
macro_rules! choices {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident {$(
            $(#[$variant_meta:meta])*
            $variant:ident = $text:literal $(| $alias:literal)*,
        )+}
    )*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $text $(, alias = $alias)*)] $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that settings use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($text $(| $alias)* => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ALL[0]
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl $crate::leaf::Leaf for $name {
            fn expects() -> String {
                $crate::leaf::one_of(&[$($text $(, $alias)*),+])
            }

            fn read(value: &serde_json::Value) -> Option<Self> {
                Self::from_name(value.as_str()?.trim())
            }
        }
    )*};
}

/// Lists names for a message, as in "`a`, `b` or `c`".
pub fn one_of(names: &[&str]) -> String {
    let names: Vec<String> = names.iter().map(|name| format!("`{name}`")).collect();
    match names.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => names.concat(),
    }
}

impl Leaf for bool {
    fn expects() -> String {
        one_of(&["true", "false"])
    }

    fn read(value: &Value) -> Option<Self> {
        // An argument may use YAML's spellings too.
        match String::read(value)?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }
}

impl Leaf for f64 {
    fn expects() -> String {
        "a number".into()
    }

    fn read(value: &Value) -> Option<Self> {
        let number = match value {
            Value::String(text) => text.trim().replace('_', "").parse().ok(),
            other => other.as_f64(),
        };
        number.filter(|number: &f64| number.is_finite())
    }
}

impl Leaf for u64 {
    fn expects() -> String {
        "a whole number".into()
    }

    fn read(value: &Value) -> Option<Self> {
        const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        value.as_u64().or_else(|| {
            let whole = |x: &f64| x.fract() == 0.0 && (0.0..=LARGEST_EXACT).contains(x);
            f64::read(value).filter(whole).map(|x| x as u64)
        })
    }
}

impl Leaf for usize {
    fn expects() -> String {
        u64::expects()
    }

    fn read(value: &Value) -> Option<Self> {
        // The bound keeps the product of two sizes from overflowing.
        u32::try_from(u64::read(value)?).ok().map(|n| n as usize)
    }

    fn means_none(value: &Value) -> bool {
        f64::read(value).is_some_and(|x| x <= 0.0) || String::means_none(value)
    }
}

impl Leaf for String {
    fn expects() -> String {
        "text".into()
    }

    fn read(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
            _ => None,
        }
    }

    fn means_none(value: &Value) -> bool {
        value.as_str().is_some_and(|text| matches!(text, "" | "None"))
    }
}

impl Leaf for PathBuf {
    fn expects() -> String {
        "a path".into()
    }

    fn read(value: &Value) -> Option<Self> {
        let text = String::read(value).filter(|text| !text.is_empty())?;
        Some(expand_home(&text).into())
    }

    fn means_none(value: &Value) -> bool {
        String::means_none(value)
    }
}

/// Replaces a leading `~`, which the shell leaves alone inside lists, quotes and files.
pub fn expand_home(path: &str) -> String {
    match (path.strip_prefix('~'), std::env::home_dir()) {
        (Some(rest), Some(home)) if rest.is_empty() || rest.starts_with('/') => {
            format!("{}{rest}", home.display())
        }
        _ => path.to_owned(),
    }
}

impl<T: Leaf> Leaf for Option<T> {
    fn expects() -> String {
        T::expects()
    }

    fn read(value: &Value) -> Option<Self> {
        if value.is_null() || T::means_none(value) {
            return Some(None);
        }
        T::read(value).map(Some)
    }
}

impl<T: Leaf> Leaf for Vec<T> {
    fn expects() -> String {
        format!("a list, each item {}", T::expects())
    }

    fn read(value: &Value) -> Option<Self> {
        match value {
            Value::Array(items) => items.iter().map(T::read).collect(),
            Value::Null => Some(Vec::new()),
            _ if String::means_none(value) => Some(Vec::new()),
            // verl writes some lists as `a,b` in one string.
            Value::String(text) => T::read(value).map(|item| vec![item]).or_else(|| {
                let read = |item: &str| T::read(&item.trim().into());
                text.split(',').map(read).collect()
            }),
            _ => T::read(value).map(|item| vec![item]),
        }
    }
}

impl Leaf for [f64; 2] {
    fn expects() -> String {
        "a list of two numbers".into()
    }

    fn read(value: &Value) -> Option<Self> {
        Vec::read(value)?.try_into().ok()
    }
}

impl Leaf for Map<String, Value> {
    fn expects() -> String {
        "a mapping".into()
    }

    fn read(value: &Value) -> Option<Self> {
        value.as_object().cloned()
    }
}
