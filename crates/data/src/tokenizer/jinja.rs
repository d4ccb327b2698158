//! The dialect of Jinja in which transformers renders chat templates.

use std::fmt::Write;

use chrono::{DateTime, FixedOffset};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::python_json::{JsonStyle, repr};

/// Compiles `(name, source)` pairs. An error carries the name of its template.
pub(super) fn compile(templates: &[(String, String)]) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
    jinja.add_filter("string", python_str);
    jinja.add_filter("tojson", tojson);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    // In Python, None cannot be iterated, and strings and mappings count as sequences.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        use ValueKind::*;
        matches!(value.kind(), Seq | String | Map | Undefined)
    });

    // A generation block prints its body in a scope of its own, and so does `with`.
    let generation =
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern");
    for (name, source) in templates {
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = generation.replace_all(&source, "${1}with${2}").into_owned();
        jinja.add_template_owned(name.clone(), source)?;
    }
    Ok(jinja)
}

/// Makes `strftime_now` give one time, so that a prompt keeps its tokens across midnight.
pub(super) fn set_date(jinja: &mut Environment, date: DateTime<FixedOffset>) {
    jinja.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", date.format(format))
            .map(|()| text)
            .map_err(|_| invalid(format!("`{format}` is not a time format")))
    });
}

pub(super) fn describe(error: &Error) -> String {
    let what = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        Some(line) => format!("{what} (line {line} of the template)"),
        None => what,
    }
}

fn python_str(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(float) if value.kind() == ValueKind::Number && !value.is_integer() => repr(float),
        _ => value.to_string(),
    }
}

fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let is_on = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0)),
    });
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None if indent.is_some() => (",".to_owned(), ": ".to_owned()),
        None => (", ".to_owned(), ": ".to_owned()),
    };
    let style = JsonStyle {
        ensure_ascii: is_on(option("ensure_ascii")?.or(ensure_ascii)),
        indent,
        item_separator,
        key_separator,
    };
    if value.is_undefined() {
        return Err(invalid("tojson was given a field that is missing".to_owned()));
    }
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if is_on(option("sort_keys")?) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(style.dumps(&json))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
