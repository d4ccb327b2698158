//! Servers written with MCP's own SDK, on standard input or on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::*;

const SERVER: &str = r#"
import os, socket, sys
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="ERROR")

@server.tool()
def total(numbers: list[int]) -> str:
    """Adds."""
    if not numbers:
        raise ToolError("nothing\nto add")
    return str(sum(numbers))

@server.tool()
def pid(die: bool = False) -> str:
    return os._exit(1) if die else os.environ.get("PREFIX", "") + str(os.getpid())

if "MORE" in os.environ:
    from mcp import types

    @server.tool()
    def give(result: dict) -> types.CallToolResult:
        return types.CallToolResult.model_validate(result)

    def die_once(log: str) -> str:
        open(log, "a").write("x")
        return os._exit(1) if open(log).read() == "x" else "done"

    server.tool("write")(die_once)
    server.tool("read", annotations=types.ToolAnnotations(read_only_hint=True))(die_once)

if len(sys.argv) == 1:
    server.run()
else:
    import uvicorn
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer key") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])
"#;

struct HttpServer {
    child: Child,
    origin: String,
}

impl HttpServer {
    fn start(project: &Project, transport: &str) -> Self {
        let mut command = Command::new(project.path("python"));
        let mut child =
            command.args(["server.py", transport]).stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { child, origin: format!("http://127.0.0.1:{port}") }
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn project() -> Project {
    let mut project = Project::new();
    project.write("server.py", SERVER);
    project.setup.tool_config_path = Some("tools.yaml".into());
    project
}

#[test]
fn a_stdio_server_is_started_again_after_it_dies_and_ends_with_the_driver() {
    let project = project();
    project.write(
        "tools.yaml",
        "tools: [mcp: {command: python3, args: [server.py], env: {PREFIX: 0}}]",
    );
    let hosts = project.start();
    assert_eq!(tool_names(&hosts), ["total", "pid"]);
    let numbers = &hosts.catalogue().tools[0]["function"]["parameters"]["properties"]["numbers"];
    assert_eq!(numbers["items"], json!({"type": "integer"}));

    let sums = wait(join_all((0..16).map(|n| call(&hosts, "total", json!({"numbers": [n, 100]})))));
    assert_eq!(sums, Vec::from_iter((100..116).map(|sum| Ok(sum.to_string()))));
    let failure = wait(call(&hosts, "total", json!({"numbers": []}))).unwrap_err();
    assert_mentions(last_line(&failure), &["nothing to add"]);

    let first = wait(call(&hosts, "pid", json!({}))).unwrap();
    assert!(first.starts_with('0'), "{first}");
    assert_mentions(wait(call(&hosts, "pid", json!({"die": true}))).unwrap_err(), &["closed"]);
    let second = wait(call(&hosts, "pid", json!({}))).unwrap();
    assert_ne!(first, second);
    drop(hosts);
    assert_ends(&second);
}

const MORE_TOOLS: &str = "tools: [mcp: {command: python3, args: [server.py], env: {MORE: 1}}]";

#[test]
fn every_kind_of_result_has_its_text() {
    let project = project();
    project.write("tools.yaml", MORE_TOOLS);
    let hosts = project.start();
    let embedded = |resource| json!({"content": [{"type": "resource", "resource": resource}]});
    let link = json!({"type": "resource_link", "name": "notes", "uri": "file:///notes.txt"});
    let text = json!({"type": "text", "text": "one"});
    for (result, expected) in [
        (embedded(json!({"uri": "file:///a", "text": "héllo"})), "héllo"),
        (embedded(json!({"uri": "file:///a", "blob": "aGk=", "mimeType": "text/csv"})), "hi"),
        (embedded(json!({"uri": "file:///a", "blob": "aGk="})), "[binary resource](file:///a)"),
        (
            json!({"content": [{"type": "image", "data": "aGk=", "mimeType": "image/png"}]}),
            "[image]",
        ),
        (json!({"content": [text, link]}), "one\n[notes](file:///notes.txt)"),
        (json!({"content": [], "structuredContent": {"é": [1]}}), r#"{"é": [1]}"#),
        (json!({"content": [text], "structuredContent": {"n": 1}}), "one"),
    ] {
        assert_eq!(wait(call(&hosts, "give", json!({"result": result}))).unwrap(), expected);
    }
    let result = json!({"content": [], "structuredContent": {"code": 7}, "isError": true});
    let failure = wait(call(&hosts, "give", json!({"result": result}))).unwrap_err();
    assert_eq!(last_line(&failure), r#"{"code": 7}"#);
}

#[test]
fn a_model_that_reads_images_is_shown_those_of_a_result() {
    let image = json!({"type": "image", "data": "aGk=", "mimeType": "image/png"});
    let resource = json!({"uri": "file:///a", "blob": "aGk=", "mimeType": "image/png"});
    let parts = [
        image,
        json!({"type": "text", "text": "one"}),
        json!({"type": "resource", "resource": resource}),
        json!({"type": "image", "data": "aGk=", "mimeType": "image/svg+xml"}),
    ];
    let mut project = project();
    project.write("tools.yaml", MORE_TOOLS);
    project.setup.vision = Some(VisionSetup::default());
    let (episode, store) = images::episode_that_sees(&project.start());
    let result = wait(episode.tool("give", object(json!({"result": {"content": parts}})), &[]));
    assert_eq!(images::outline(&result.unwrap().content, &store, b"hi"), "[FILE]one[FILE][image]");
}

#[test]
fn a_call_whose_server_is_lost_is_repeated_only_if_the_server_allows_it() {
    let project = project();
    project.write("tools.yaml", MORE_TOOLS);
    let hosts = project.start();
    let episode = hosts.episode(Map::new());
    let run = |name| wait(episode.tool(name, object(json!({"log": name})), &[]));
    assert_eq!(run("write").unwrap_err().kind, FailureKind::Crash);
    assert_eq!(run("read").unwrap().content, "done");
    assert_eq!([project.read("write"), project.read("read")], ["x", "xx"]);
    assert_eq!(episode.lost_calls(), 2);
}

#[test]
fn an_http_server_gets_its_headers_and_its_loss_fails_only_the_call() {
    let project = project();
    let server = HttpServer::start(&project, "http");
    let url = format!("{}/mcp", server.origin);
    let entry = json!({"url": url, "headers": {"Authorization": "Bearer key"}});
    project.write("tools.yaml", &json!({"tools": [{"mcp": entry}]}).to_string());
    let hosts = project.start();
    assert_eq!(wait(call(&hosts, "total", json!({"numbers": [1, 2]}))).unwrap(), "3");

    let mut unknown = entry.clone();
    unknown["tool_selected_list"] = json!(["totl"]);
    let mistakes = [
        unknown,
        json!({"url": format!("{url}?secret")}),
        json!({"command": "./absent"}),
        json!({"url": url, "headers": {"Authorization": "Bearer secret\n"}}),
    ];
    project.write("tools.yaml", &json!({"tools": mistakes.map(|m| json!({"mcp": m}))}).to_string());
    let refusal = project.refusal().to_string();
    assert_mentions(&refusal, &["`totl`", "total, pid", &url, "entry 3", "No such file"]);
    assert!(!refusal.contains("secret"), "{refusal}");

    for (die, kind) in [(true, FailureKind::Crash), (false, FailureKind::Exception)] {
        let failure = wait(call(&hosts, "pid", json!({"die": die}))).unwrap_err();
        assert_eq!(failure.kind, kind, "{failure}");
    }
}

#[test]
fn verls_form_names_a_class_and_a_file_of_servers() {
    let project = project();
    let server = HttpServer::start(&project, "sse");
    let entry = json!({"url": format!("{}/sse", server.origin), "auth_token": "key"});
    project.write("servers.json", &json!({"mcpServers": {"sums": entry}}).to_string());
    project.write(
        "mine.py",
        r#"
from verl.tools.mcp_base_tool import MCPBaseTool

class Bracketed(MCPBaseTool):
    def _parse_tool_result(self, content):
        return f"[{content[0].text}]", {}
"#,
    );
    project.write(
        "tools.yaml",
        "tools:
          - class_name: mine.Bracketed
            config: {type: mcp, rate_limit: 120, timeout: 120}
            mcp: {mcp_servers_config_path: ./servers.json, tool_selected_list: [total]}",
    );
    let hosts = project.start();
    let numbers = json!({"type": "array", "items": {"type": "integer"}});
    let parameters =
        json!({"type": "object", "properties": {"numbers": numbers}, "required": ["numbers"]});
    let function =
        json!({"name": "total", "description": "Adds.", "parameters": parameters, "strict": false});
    assert_eq!(hosts.catalogue().tools, [json!({"type": "function", "function": function})]);
    assert_eq!(wait(call(&hosts, "total", json!({"numbers": [1, 2]}))).unwrap(), "[3]");
}
