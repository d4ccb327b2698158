//! Tool calls in the Hermes format: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.

use ferl_base::Result;
use ferl_data::Tokenizer;
use serde_json::{Map, Value};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
pub const TAGS: [&str; 4] = [OPEN, CLOSE, THINK, END_THINK];

/// How far back in a prompt to look for the tag that opens reasoning.
const GENERATION_PROMPT_TOKENS: usize = 256;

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

#[derive(Debug, Clone, Copy)]
enum State {
    Text,
    Reasoning,
    /// In a block, and outside its JSON strings.
    Json,
    InString,
    /// After a backslash in a string.
    Escaped,
    /// In a block that is no JSON. Its quotes mean nothing, so it ends at its first closing tag.
    Broken,
}

/// Splits a response into parts as it arrives. Reasoning is text, whatever it holds, and a tag
/// inside a call's string is part of that string.
///
/// A broken block is read again, yet the work is linear: a block that opens inside another's
/// string disagrees with it on what is quoted, so one of the two ends at the next `<` or `\`.
#[derive(Debug)]
pub struct Parser {
    state: State,
    /// An open block, or what may be the start of a tag.
    held: String,
    /// The byte of `held` at which the next part begins.
    start: usize,
    /// The next byte of `held` to read.
    at: usize,
}

impl Parser {
    /// `in_reasoning` is what [`opens_reasoning`] says of the prompt.
    pub fn new(in_reasoning: bool) -> Self {
        let state = if in_reasoning { State::Reasoning } else { State::Text };
        Self { state, held: String::new(), start: 0, at: 0 }
    }

    /// Returns the parts that are now certain, which at the response's end is all of them.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        self.held += text;
        let mut parts = Vec::new();
        while self.step(is_last, &mut parts) {}
        if matches!(self.state, State::Text | State::Reasoning) {
            self.release_text(&mut parts);
        }
        self.held.drain(..self.start);
        (self.start, self.at) = (0, self.at - self.start);
        parts
    }

    /// Reads one byte or tag. False if it needs more text.
    fn step(&mut self, is_last: bool, parts: &mut Vec<Part>) -> bool {
        use State::*;
        let rest = &self.held.as_bytes()[self.at..];
        let is_cut = |tag: &&str| rest.len() < tag.len() && tag.as_bytes().starts_with(rest);
        if !is_last && TAGS.iter().any(is_cut) {
            return false;
        }
        let tag = TAGS.into_iter().find(|tag| rest.starts_with(tag.as_bytes()));
        let (state, length) = match (self.state, tag, rest.first().copied()) {
            (Text | Reasoning, _, None) => return false,
            (Text, Some(OPEN), _) => {
                self.release_text(parts);
                (Json, OPEN.len())
            }
            (Text, Some(THINK), _) => (Reasoning, THINK.len()),
            (Reasoning, Some(END_THINK), _) => (Text, END_THINK.len()),
            (Json, _, Some(b'"')) | (Escaped, _, Some(_)) => (InString, 1),
            (InString, _, Some(b'"')) => (Json, 1),
            (InString, _, Some(b'\\')) => (Escaped, 1),
            (Json | Broken, Some(CLOSE), _) => (self.close_block(parts), 0),
            (Json, _, Some(b'<' | b'\\')) | (Json | InString | Escaped, _, None) => {
                (self.read_again(), 0)
            }
            (Broken, Some(THINK), _) | (Broken, _, None) => {
                let cause = format!("it has no {CLOSE}");
                parts.push(Part::Malformed { text: self.take(), cause });
                (Text, 0)
            }
            (state, ..) => (state, 1),
        };
        self.state = state;
        self.at += length;
        true
    }

    fn close_block(&mut self, parts: &mut Vec<Part>) -> State {
        let json = &self.held[self.start + OPEN.len()..self.at];
        let outcome = call(json);
        // A stray quote has made a string of the next block's start.
        if outcome.is_err() && matches!(self.state, State::Json) && json.contains(OPEN) {
            return self.read_again();
        }
        self.at += CLOSE.len();
        let text = self.take();
        parts.push(outcome.map_or_else(|cause| Part::Malformed { text, cause }, Part::Call));
        State::Text
    }

    fn read_again(&mut self) -> State {
        self.at = self.start + OPEN.len();
        State::Broken
    }

    fn release_text(&mut self, parts: &mut Vec<Part>) {
        if self.at > self.start {
            parts.push(Part::Text(self.take()));
        }
    }

    fn take(&mut self) -> String {
        let start = std::mem::replace(&mut self.start, self.at);
        self.held[start..self.at].to_owned()
    }
}

/// Whether the response to `prompt` begins as reasoning, because the template has opened it.
pub fn opens_reasoning(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<bool> {
    let tail = &prompt[prompt.len().saturating_sub(GENERATION_PROMPT_TOKENS)..];
    let spelling = tokenizer.decode(tail, false)?;
    let open = spelling.rsplit_once(THINK).filter(|(_, thought)| !thought.contains(END_THINK));
    let Some((before, thought)) = open else {
        return Ok(false);
    };
    // A template may also write the first words. A tag that a message only mentions is in the
    // middle of a line, or is followed by the special token that ends the message.
    Ok(thought.trim().is_empty()
        || (before.ends_with(['\n', '>']) && tokenizer.decode(tail, true)?.ends_with(thought)))
}

/// The blocks of a whole response: each a call, or the reason that it is none.
pub(crate) fn calls(text: &str, in_reasoning: bool) -> Vec<Result<ToolCall, String>> {
    let (mut blocks, mut has_seen_a_tag) = (Vec::new(), in_reasoning);
    for part in Parser::new(in_reasoning).push(text, true) {
        match part {
            Part::Text(text) if !has_seen_a_tag => {
                let (opening, closing) = (text.find(THINK), text.find(END_THINK));
                // Some models begin to reason with no tag, and only close their reasoning.
                if closing.is_some_and(|closing| opening.is_none_or(|opening| closing < opening)) {
                    blocks.clear();
                }
                has_seen_a_tag = opening.or(closing).is_some();
            }
            Part::Text(_) => {}
            Part::Call(call) => blocks.push(Ok(call)),
            Part::Malformed { cause, .. } => blocks.push(Err(cause)),
        }
    }
    blocks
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
            let (mut parser, mut parts) = (Parser::new(false), Vec::new());
            for piece in letters.chunks(size) {
                parts.extend(parser.push(&String::from_iter(piece), false));
            }
            parts.extend(parser.push("", true));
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
        assert!(
            matches!(&calls(&block, false)[..], [Err(cause)] if cause.contains("recursion limit"))
        );
    }

    const CALL: &str = r#"<tool_call>{"name":"f","arguments":{"é":1}}</tool_call>"#;

    fn block(name: &str, text: &str) -> String {
        format!("{OPEN}{}{CLOSE}", json!({"name": name, "arguments": {"text": text}}))
    }

    /// The name of each call, and `!` for a malformed block.
    fn names(text: &str) -> String {
        let names = parse(text).into_iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Call(call) => Some(call.name),
            Part::Malformed { .. } => Some("!".into()),
        });
        Vec::from_iter(names).join(" ")
    }

    #[test]
    fn reasoning_is_never_searched_for_calls() {
        let (draft, real) = (block("draft", ""), block("real", ""));
        for (text, expected) in [
            (format!("<think>Try {draft}?</think>\n{real}"), "real"),
            (format!("<think>Never closed: {draft}"), ""),
            (format!("<think>{OPEN}{{\"na</think>{real}"), "real"),
            (format!("{real}<think>{draft}</think>{real}<think>{draft}"), "real real"),
            (format!("{OPEN} wait <think>{draft}{draft}</think>{real}"), "! real"),
        ] {
            assert_eq!(names(&text), expected, "{text}");
        }
        for is_opened in [true, false] {
            let found = calls(&format!("{draft}</think>{real}"), is_opened);
            assert!(matches!(&found[..], [Ok(call)] if call.name == "real"));
        }
        assert_eq!(calls(&draft, true), []);
    }

    #[test]
    fn a_prompt_opens_reasoning_only_in_its_last_turn() {
        let tokenizer = crate::episode::testing::byte_tokenizer("{{ messages }}");
        for (prompt, expected) in [
            ("Hi<|end|>assistant\n<think>\n", true),
            ("Assistant: <think>", true),
            ("Hi<|end|>assistant\n<think>\nOkay, so", true),
            ("Hi<|end|>assistant\n<think>\n\n</think>\n\n", false),
            ("Begin with\n<think><|end|>assistant\n", false),
            ("User: use <think> tags. Assistant:", false),
        ] {
            let ids = tokenizer.encode(prompt).unwrap();
            assert_eq!(opens_reasoning(&tokenizer, &ids).unwrap(), expected, "{prompt}");
        }
    }

    #[test]
    fn a_stray_quote_spoils_only_its_own_block() {
        let (broken, real) = (format!(r#"{OPEN}{{"name": "f}}{CLOSE}"#), block("real", CLOSE));
        assert_eq!(
            names(&format!("{broken}{real}{broken}{broken}{real}{broken}")),
            "! real ! ! real !"
        );
    }

    #[test]
    fn the_work_is_linear_whatever_is_repeated() {
        for unit in [
            OPEN,
            "<tool_call>\"",
            "<tool_call>\"</tool_call>",
            "<tool_call>\\\"</tool_call>",
            CALL,
        ] {
            for opening in ["", "<tool_call>\"", "<tool_call>{\"a\": \"</tool_call>"] {
                let text = format!("{opening}{}", unit.repeat(2000));
                let mut parser = Parser { held: text.clone(), ..Parser::new(false) };
                let steps = (0..).take_while(|_| parser.step(true, &mut Vec::new())).count();
                assert!(steps <= 3 * text.len(), "{steps} steps for {opening}{unit}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_text_is_lost_however_it_arrives(
            text in r#"(§|</?tool_call>|</?think>|</?t|</?tool_|call>|"name":|[<>{}"\\ \né🙂]){0,8}"#,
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

        #[test]
        fn a_string_argument_may_hold_any_tag(
            text in r#"(</?tool_call>|</?think>|[<{}"\\\né]){0,5}"#,
        ) {
            let arguments = Map::from_iter([("text".into(), json!(text))]);
            let call = Part::Call(ToolCall { name: "f".into(), arguments });
            prop_assert_eq!(parse(&block("f", &text).repeat(2)), [call.clone(), call]);
        }
    }
}
