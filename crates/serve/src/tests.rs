//! The server on a scripted sampler, for what a client cannot see: the calls to the sampler.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{fs, thread};

use ferl_base::{Error, Result};
use ferl_data::Tokenizer;
use ferl_media::testing::StandIn;
use ferl_media::{MediaStore, Source};
use ferl_protocol::{Completion, Drawn, Finish, Generate, Sampler, StreamingSampler, Token};
use ferl_rollout::formats::Format;
use serde_json::{Map, Value, json};

use crate::{Access, ImagePolicy, ServedModel, Server};

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Ids below it are bytes.
const WORD: u32 = 256;
const END: u32 = 257;
const TAG: u32 = 258;
/// As in Mistral's older templates.
pub const SYSTEM_WHILE_USER_IS_LAST: &str = "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}\
        {{ messages[0].content }}{% endif %}{{ m.content }}{% endfor %}";

fn tokenizer() -> Tokenizer {
    tokenizer_with(
        "{{ tools }}{{ messages }}{% if messages[0].content == 'think' %}<think>{% endif %}",
    )
}

/// In SentencePiece's style. The Python tests have the byte-level kind.
pub fn tokenizer_with(template: &str) -> Tokenizer {
    let pieces = (0..WORD).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = pieces.chain(["▁word", "</s>", "<tool_call>"].map(String::from));
    let vocabulary: Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let file = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    });
    let config = json!({"eos_token": "</s>", "pad_token": "<tool_call>"});
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Tokenizer::load(folder.path(), Some(template), &Map::new()).unwrap()
}

#[derive(Debug, PartialEq)]
enum SamplerCall {
    Generate(u64),
    Abort(Vec<u64>),
    AbortSample(u64, usize),
}

/// Samples the tokens that the test sends it, and reports each call to the test.
struct ScriptedSampler {
    calls: Sender<SamplerCall>,
    to_draw: Receiver<Result<Vec<Token>>>,
}

impl ScriptedSampler {
    fn record(&self, call: SamplerCall) -> Result<()> {
        self.calls.send(call).unwrap();
        Ok(())
    }
}

impl Sampler for ScriptedSampler {
    fn generate(&mut self, requests: Vec<Generate>) -> Result<()> {
        self.record(SamplerCall::Generate(requests[0].id))
    }

    fn abort(&mut self, requests: Vec<u64>) -> Result<()> {
        self.record(SamplerCall::Abort(requests))
    }

    fn poll(&mut self) -> Result<Vec<Completion>> {
        Ok(Vec::new())
    }
}

impl StreamingSampler for ScriptedSampler {
    fn drawn(&mut self) -> Result<Drawn> {
        Ok(Drawn { tokens: self.to_draw.try_recv().unwrap_or(Ok(Vec::new()))?, has_more: false })
    }

    fn abort_sample(&mut self, request: u64, sample: usize) -> Result<()> {
        self.record(SamplerCall::AbortSample(request, sample))
    }
}

struct Running {
    address: SocketAddr,
    calls: Receiver<SamplerCall>,
    to_draw: Sender<Result<Vec<Token>>>,
    stop: Arc<AtomicBool>,
    thread: thread::JoinHandle<Result<()>>,
}

impl Running {
    /// With room for one request.
    fn start() -> Self {
        Self::with(Format::hermes(), tokenizer())
    }

    fn with(format: &'static Format, tokenizer: Tokenizer) -> Self {
        let server = Server::bind("127.0.0.1", 0).unwrap();
        let images = tokenizer.media().ok().map(|it| ImagePolicy::new(it, None, &[], 2).unwrap());
        let model = ServedModel {
            name: "m".into(),
            tokenizer: tokenizer.into(),
            stop_tokens: vec![END],
            format,
            separates_reasoning: !format.has_think_tags(),
            vocabulary: 259,
            context: 1000,
        };
        let access = Access { api_key: None, max_requests: 1, images };
        let (calls, to_draw) = (channel(), channel());
        let mut script = ScriptedSampler { calls: calls.0, to_draw: to_draw.1 };
        let stop = Arc::new(AtomicBool::new(false));
        Self {
            address: server.address(),
            calls: calls.1,
            to_draw: to_draw.0,
            stop: stop.clone(),
            thread: thread::spawn(move || {
                server.run(model, access, &mut script, || stop.load(Ordering::Relaxed))
            }),
        }
    }

    fn post(&self, path: &str, body: Value) -> TcpStream {
        self.post_with("", path, body)
    }

    /// Each of `headers` ends with a line break.
    fn post_with(&self, headers: &str, path: &str, mut body: Value) -> TcpStream {
        body["model"] = json!("m");
        let (mut socket, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\n{headers}connection: close\r\ncontent-length");
        write!(socket, "{head}: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }

    fn chat(&self, mut body: Value) -> TcpStream {
        body["messages"] = json!([{"role": "user", "content": "hi"}]);
        self.post("/v1/chat/completions", body)
    }

    #[track_caller]
    fn expect(&self, call: SamplerCall) {
        assert_eq!(self.calls.recv_timeout(TIMEOUT), Ok(call));
    }

    fn draw(&self, request: u64, sample: usize, ids: impl IntoIterator<Item = u32>) {
        let token = |id| Token {
            request,
            sample,
            id,
            log_prob: -1.0,
            entropy: 0.0,
            weight_version: 0,
            alternatives: Vec::new(),
            finish: (id == END).then_some(Finish::StopToken),
        };
        let tokens = ids.into_iter().map(token).collect();
        self.to_draw.send(Ok(tokens)).unwrap();
    }

    fn stop(self) -> Result<()> {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn response(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

fn body(socket: TcpStream) -> Value {
    serde_json::from_str(response(socket).split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn a_client_that_leaves_has_its_request_aborted_and_frees_its_permit() {
    let server = Running::start();
    for (id, streams) in (0..).zip([false, true, false]) {
        let client = server.chat(json!({"stream": streams}));
        server.expect(SamplerCall::Generate(id));
        assert!(response(server.chat(json!({}))).starts_with("HTTP/1.1 429"));
        drop(client);
        server.expect(SamplerCall::Abort(vec![id]));
    }
    server.stop().unwrap();
}

#[test]
fn by_default_an_image_must_be_in_the_request_and_is_decoded_once() {
    let template = "{% for part in messages[0].content %}<tool_call>{% endfor %}";
    let processor = StandIn { placeholder: ("<tool_call>", TAG), ..StandIn::default() };
    let (processed, store) = (processor.processed.clone(), MediaStore::new(Box::new(processor)));
    let mut tokenizer = tokenizer_with(template);
    tokenizer.set_media(Ok(store.clone()));
    let server = Running::with(Format::hermes(), tokenizer);
    let show = |url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        let messages = json!([{"role": "user", "content": content}]);
        server.post("/v1/chat/completions", json!({"messages": messages}))
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "cat").unwrap();
    assert!(response(show(file.path().to_str().unwrap())).contains("--allowed-local-media-path"));
    let url = format!("http://{}/v1/models", server.address);
    assert!(response(show(&url)).contains("--allowed-media-domains"));
    assert_eq!(processed.load(Ordering::Relaxed), 0);

    for id in 0..2 {
        let client = show("data:;base64,Y2F0");
        server.expect(SamplerCall::Generate(id));
        server.draw(id, 0, [END]);
        assert_eq!(body(client)["usage"]["prompt_tokens"], 3);
        server.expect(SamplerCall::Abort(vec![id]));
    }
    assert_eq!(processed.load(Ordering::Relaxed), 1);
    let item = store.get(Source::image("cat".into()).resized_once().digest()).unwrap();
    let forged = json!({"prompt": Vec::from_iter(item.ids.clone())});
    assert!(response(server.post("/v1/completions", forged)).contains("is no token"));
    server.stop().unwrap();
}

#[test]
fn a_stop_string_aborts_its_own_sample_and_later_tokens_do_not_count() {
    let server = Running::start();
    let client = server.chat(json!({"n": 2, "stop": "✓!"}));
    server.expect(SamplerCall::Generate(0));
    server.draw(0, 1, bytes("a✓!late"));
    server.expect(SamplerCall::AbortSample(0, 1));
    server.draw(0, 0, [bytes("b✓"), vec![END]].concat());
    let reply = body(client);
    let contents = [0, 1].map(|index| &reply["choices"][index]["message"]["content"]);
    assert_eq!(contents, ["b✓", "a"]);
    assert_eq!(reply["usage"]["completion_tokens"], 10);
    server.stop().unwrap();
}

#[test]
fn only_a_message_loses_the_space_before_its_first_word() {
    let server = Running::start();
    let ids = [WORD, WORD, 32, 33, END];
    let client = server.chat(json!({}));
    server.expect(SamplerCall::Generate(0));
    server.draw(0, 0, ids);
    assert_eq!(body(client)["choices"][0]["message"]["content"], "word word !");
    server.expect(SamplerCall::Abort(vec![0]));

    let client = server.post("/v1/completions", json!({"prompt": "a"}));
    server.expect(SamplerCall::Generate(1));
    server.draw(1, 0, ids);
    assert_eq!(body(client)["choices"][0]["text"], " word word !");
    server.stop().unwrap();
}

#[test]
fn a_tag_that_is_a_special_token_opens_a_call() {
    let server = Running::start();
    let client = server.chat(json!({"tools": [{"function": {"name": "f"}}]}));
    server.expect(SamplerCall::Generate(0));
    let rest = bytes("{\"name\": \"f\", \"arguments\": {}}</tool_call>\n");
    server.draw(0, 0, [vec![TAG], rest, vec![END]].concat());
    let choice = &body(client)["choices"][0];
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!(choice["message"]["content"], Value::Null);
    assert_eq!(choice["message"]["tool_calls"][0]["function"]["name"], "f");
    server.stop().unwrap();
}

#[test]
fn a_draft_in_reasoning_is_content_and_a_closing_tag_in_a_string_is_an_argument() {
    let call = |name: &str| {
        let call = json!({"name": name, "arguments": {"text": "</tool_call>"}});
        format!("<tool_call>{call}</tool_call>")
    };
    let server = Running::start();
    for (id, (question, opening)) in (0..).zip([("hi", "<think>"), ("think", "")]) {
        let request = json!({
            "messages": [{"role": "user", "content": question}],
            "tools": [{"function": {"name": "real"}}],
            "parallel_tool_calls": false,
        });
        let client = server.post("/v1/chat/completions", request);
        server.expect(SamplerCall::Generate(id));
        let thought = format!("{opening}{}</think>", call("draft"));
        server.draw(id, 0, bytes(&format!("{thought}\n{}", call("real"))));
        let message = &body(client)["choices"][0]["message"];
        assert_eq!(message["content"], thought);
        let function = json!({"name": "real", "arguments": r#"{"text":"</tool_call>"}"#});
        assert_eq!(message["tool_calls"][0]["function"], function);
        server.expect(SamplerCall::AbortSample(id, 0));
        server.expect(SamplerCall::Abort(vec![id]));
    }
    server.stop().unwrap();
}

#[test]
fn reasoning_content_is_the_same_streamed_or_not() {
    let harmony = "<|channel|>analysis<|message|> So é. <|end|>\
                   <|start|>assistant<|channel|>final<|message|>It is 4.";
    for (name, separates, said) in [
        ("hermes", json!(true), "<think>\nSo é.\n</think>\n\nIt is 4."),
        ("gemma4", Value::Null, "<|channel>thought\nSo é.\n<channel|>It is 4."),
        ("gpt-oss", Value::Null, harmony),
    ] {
        let server = Running::with(Format::named(name, "test").unwrap(), tokenizer());
        for (id, streams) in (0..).zip([false, true]) {
            let client = server.chat(json!({"stream": streams, "separate_reasoning": separates}));
            server.expect(SamplerCall::Generate(id));
            server.draw(id, 0, [bytes(said), vec![END]].concat());
            let text = response(client);
            let objects =
                text.lines().filter_map(|line| line.trim_start_matches("data: ").parse().ok());
            let key = if streams { "delta" } else { "message" };
            let parts =
                Vec::from_iter(objects.map(|object: Value| object["choices"][0][key].clone()));
            let joined =
                |field| String::from_iter(parts.iter().filter_map(|part| part[field].as_str()));
            assert_eq!(
                ["reasoning_content", "content"].map(joined),
                ["So é.", "It is 4."],
                "{text}"
            );
            server.expect(SamplerCall::Abort(vec![id]));
        }
        server.stop().unwrap();
    }
}

#[test]
fn a_message_that_only_the_opening_shows_is_refused_without_kept_ids() {
    let server = Running::with(Format::hermes(), tokenizer_with(SYSTEM_WHILE_USER_IS_LAST));
    let post = |roles: &[&str]| {
        let messages = roles.iter().map(|role| json!({"role": role, "content": "a"}));
        server.post("/v1/chat/completions", json!({"messages": Vec::from_iter(messages)}))
    };
    let refusal = response(post(&["system", "assistant", "tool"]));
    assert!(refusal.contains("leaves out (message 1)"), "{refusal}");
    let refusal = response(post(&["system", "user", "assistant", "tool"]));
    assert!(refusal.contains("leaves out (message 1)"), "{refusal}");
    let _client = post(&["system", "user", "assistant", "user"]);
    assert!(matches!(server.calls.recv_timeout(TIMEOUT), Ok(SamplerCall::Generate(_))));
    server.stop().unwrap();
}

#[test]
fn without_a_key_a_web_page_is_refused_and_local_programs_are_not() {
    let server = Running::start();
    // A request that is let in goes on to be refused for its empty prompt.
    for (headers, status) in [
        ("host: site.example|origin: http://site.example|content-type: text/plain", 403),
        ("host: site.example:8000|content-type: application/json", 403),
        ("host: 127.0.0.1.site.example", 403),
        ("host: localhost.site.example", 403),
        ("host: 127.0.0.1|origin: https://site.example|content-type: application/json", 403),
        ("host: 127.0.0.1|origin: null|content-type: application/json", 403),
        ("origin: http://localhost:3000|content-type: text/plain;x=application/json", 415),
        ("host: localhost|sec-fetch-site: cross-site", 415),
        ("origin: http://localhost:3000|content-type: Application/JSON; charset=utf-8", 400),
        ("host: 127.0.0.1:8000|content-type: application/x-www-form-urlencoded", 400),
        ("host: LocalHost:9", 400),
        ("host: [::1]:8000", 400),
        ("host: 0.0.0.0:8000", 400),
    ] {
        let lines = headers.replace('|', "\r\n") + "\r\n";
        let response = response(server.post_with(&lines, "/v1/completions", json!({"prompt": ""})));
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{headers}: {response}");
    }
    server.stop().unwrap();
}

#[test]
fn a_huge_prompt_is_refused_from_its_start() {
    let (server, text) = (Running::start(), "word ".repeat(1_580_000));
    for (path, request) in [
        ("/v1/completions", json!({"prompt": ["short", text]})),
        ("/v1/chat/completions", json!({"messages": [{"role": "user", "content": text}]})),
    ] {
        let error = &body(server.post(path, request))["error"];
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().contains("more than that"), "{error}");
    }
    let messages = vec![json!({"role": "user", "content": "a"}); 1001];
    let error = &body(server.post("/v1/chat/completions", json!({"messages": messages})))["error"];
    assert!(error["message"].as_str().unwrap().contains("its 1001 messages"), "{error}");
    server.stop().unwrap();
}

#[test]
fn stopping_ends_an_open_request_with_an_error() {
    for (streams, status) in [(false, "HTTP/1.1 503"), (true, "HTTP/1.1 200")] {
        let server = Running::start();
        let client = server.chat(json!({"stream": streams}));
        server.expect(SamplerCall::Generate(0));
        server.stop().unwrap();
        let response = response(client);
        assert!(response.starts_with(status), "{response}");
        assert!(response.contains(r#"{"error":{"message":"the server is stopping"#));
    }
}

#[test]
fn a_failure_of_the_sampler_stops_the_server() {
    let server = Running::start();
    let client = server.chat(json!({}));
    server.expect(SamplerCall::Generate(0));
    let failure = Error::internal("sampler", "broken");
    server.to_draw.send(Err(failure.clone())).unwrap();
    assert_eq!(body(client)["error"]["type"], "server_error");
    assert_eq!(server.stop(), Err(failure));
}
