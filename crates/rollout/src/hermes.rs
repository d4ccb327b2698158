//! Tool calls in the Hermes format: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.

use serde_json::{Map, Value};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
pub const TAGS: [&str; 2] = [OPEN, CLOSE];

#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Text(String),
    Call(ToolCall),
    /// A block that holds no call. `text` is all of it, with its tags.
    Malformed {
        text: String,
        cause: String,
    },
}

/// Splits a response into parts as it arrives. As in verl, a block ends at its first closing tag.
#[derive(Debug, Default)]
pub struct Parser {
    /// An open block, or what may be the start of an opening tag.
    held: String,
}

impl Parser {
    /// Returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held += text;
        std::iter::from_fn(|| self.next_part()).collect()
    }

    /// Returns what is left at the end of the response.
    pub fn finish(&mut self) -> Option<Part> {
        let text = std::mem::take(&mut self.held);
        if text.starts_with(OPEN) {
            let cause = format!("it has no {CLOSE}");
            return Some(Part::Malformed { text, cause });
        }
        (!text.is_empty()).then_some(Part::Text(text))
    }

    fn next_part(&mut self) -> Option<Part> {
        let held = &mut self.held;
        if held.starts_with(OPEN) {
            let end = held.find(CLOSE)?;
            let text: String = held.drain(..end + CLOSE.len()).collect();
            return Some(match call(&text[OPEN.len()..end]) {
                Ok(call) => Part::Call(call),
                Err(cause) => Part::Malformed { text, cause },
            });
        }
        let partial_tag = || held.rfind('<').filter(|&at| OPEN.starts_with(&held[at..]));
        let end = held.find(OPEN).or_else(partial_tag).unwrap_or(held.len());
        (end > 0).then(|| Part::Text(held.drain(..end).collect()))
    }
}

/// The blocks of a whole response: each a call, or the reason that it is none.
pub(crate) fn calls(text: &str) -> Vec<Result<ToolCall, String>> {
    let mut parser = Parser::default();
    let parts = parser.push(text).into_iter().chain(parser.finish());
    let blocks = parts.filter_map(|part| match part {
        Part::Text(_) => None,
        Part::Call(call) => Some(Ok(call)),
        Part::Malformed { cause, .. } => Some(Err(cause)),
    });
    blocks.collect()
}

fn call(json: &str) -> Result<ToolCall, String> {
    let mut object: Map<String, Value> =
        serde_json::from_str(json).map_err(|error| format!("it is not a JSON object: {error}"))?;
    match (object.remove("name"), object.remove("arguments")) {
        (Some(Value::String(name)), Some(Value::Object(arguments))) => {
            Ok(ToolCall { name, arguments })
        }
        (Some(Value::String(_)), _) => Err("it needs an object as `arguments`".into()),
        _ => Err("it needs a string as `name`".into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// The parts, which must be the same however the text is cut.
    fn parse(text: &str) -> Vec<Part> {
        let letters: Vec<char> = text.chars().collect();
        let in_pieces = |size| {
            let (mut parser, mut parts) = (Parser::default(), Vec::new());
            for piece in letters.chunks(size) {
                parts.extend(parser.push(&String::from_iter(piece)));
            }
            parts.extend(parser.finish());
            parts.dedup_by(|next, last| match (last, next) {
                (Part::Text(last), Part::Text(next)) => {
                    last.push_str(next);
                    true
                }
                _ => false,
            });
            parts
        };
        let whole = in_pieces(letters.len().max(1));
        (1..letters.len()).for_each(|size| assert_eq!(in_pieces(size), whole));
        whole
    }

    #[test]
    fn calls_are_found_among_text() {
        let block = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"<é>\"}}\n</tool_call>";
        let call = Part::Call(ToolCall {
            name: "f".into(),
            arguments: Map::from_iter([("x".into(), json!("<é>"))]),
        });
        let text = |text: &str| Part::Text(text.into());
        assert_eq!(
            parse(&format!("1 <tool <{block}{block}</tool_call> <tool_")),
            [text("1 <tool <"), call.clone(), call, text("</tool_call> <tool_")]
        );
    }

    #[test]
    fn a_malformed_block_is_kept_with_its_cause() {
        for (inside, expected) in [
            ("{name: f}</tool_call>", "not a JSON object"),
            ("[]</tool_call>", "not a JSON object"),
            (r#"{"arguments": {}}</tool_call>"#, "`name`"),
            (r#"{"name": "f", "arguments": 1}</tool_call>"#, "`arguments`"),
            (r#"{"name": "f", "arguments": {}}</tool_"#, "no </tool_call>"),
        ] {
            let block = format!("{OPEN}{inside}");
            let [Part::Malformed { text, cause }] = &parse(&block)[..] else {
                panic!("{block} is not reported");
            };
            assert!(*text == block && cause.contains(expected), "{cause}");
        }
    }

    #[test]
    fn endless_nesting_is_only_a_malformed_block() {
        let block = format!(r#"{OPEN}{{"name": "f", "arguments": {}{CLOSE}"#, "[".repeat(100_000));
        assert!(matches!(&calls(&block)[..], [Err(cause)] if cause.contains("recursion limit")));
    }

    const CALL: &str = r#"<tool_call>{"name":"f","arguments":{"é":1}}</tool_call>"#;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_text_is_lost_however_it_arrives(
            text in r#"(§|</?tool_call>|</?tool_|call>|"name":|[<>{}"\\ \né🙂]){0,8}"#,
        ) {
            let text = text.replace('§', CALL);
            let spelled = parse(&text).into_iter().map(|part| match part {
                Part::Text(text) | Part::Malformed { text, .. } => text,
                Part::Call(ToolCall { name, arguments }) => {
                    format!("{OPEN}{}{CLOSE}", json!({"name": name, "arguments": arguments}))
                }
            });
            prop_assert_eq!(String::from_iter(spelled), text);
        }
    }
}
