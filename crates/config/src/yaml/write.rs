use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};
use serde_json::Value;

use super::read::typing_mistake;
use crate::syntax::scalar::yaml_scalar;

/// Text that [`read`](super::read) turns into `value` again.
pub fn write(value: &Value) -> String {
    let mut events =
        vec![Event::stream_start(Encoding::Utf8), Event::document_start(None, &[], true)];
    describe(value, &mut events);
    events.extend([Event::document_end(true), Event::stream_end()]);

    let mut bytes = Vec::new();
    let mut emitter = Emitter::new();
    emitter.set_output_string(&mut bytes);
    emitter.set_unicode(true);
    emitter.set_width(-1);
    events.into_iter().try_for_each(|event| emitter.emit(event)).expect("the events are in order");
    String::from_utf8(bytes).expect("the encoding is UTF-8")
}

fn describe(value: &Value, events: &mut Vec<Event>) {
    match value {
        Value::Array(items) => {
            events.push(Event::sequence_start(None, None, true, SequenceStyle::Any));
            items.iter().for_each(|item| describe(item, events));
            events.push(Event::sequence_end());
        }
        Value::Object(map) => {
            events.push(Event::mapping_start(None, None, true, MappingStyle::Any));
            for (key, value) in map {
                events.push(text(key));
                describe(value, events);
            }
            events.push(Event::mapping_end());
        }
        Value::String(string) => events.push(text(string)),
        other => events.push(scalar(&other.to_string(), ScalarStyle::Plain)),
    }
}

fn text(text: &str) -> Event {
    let is_plain = yaml_scalar(text).is_string() && text != "<<" && typing_mistake(text).is_none();
    let style = match text.contains('\n') {
        true => ScalarStyle::Literal,
        false if is_plain => ScalarStyle::Any,
        false => ScalarStyle::SingleQuoted,
    };
    scalar(text, style)
}

fn scalar(text: &str, style: ScalarStyle) -> Event {
    Event::scalar(None, None, text, true, true, style)
}
