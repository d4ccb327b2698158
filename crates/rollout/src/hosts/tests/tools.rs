//! verl's tools and interactions, as their authors wrote them.

use super::*;

const CLASS_TOOL: &str = r#####"
import asyncio
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.reward_score import gsm8k
from verl.utils.rollout_trace import rollout_trace_op

class Checker(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.truths = {}
        self.loop = asyncio.get_running_loop()

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = kwargs["create_kwargs"].get("truth")
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, agent_data, **kwargs):
        assert asyncio.get_running_loop() is self.loop
        agent_data.extra_fields.setdefault("tried", []).append(parameters["answer"])
        right = gsm8k.compute_score("#### " + parameters["answer"], self.truths[instance_id])
        text = f"{len(self.truths)} open, {agent_data.messages[-1]['content']}, {self.config['note']}"
        return ToolResponse(text=text), right * self.config["scale"], {}

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]
"#####;

const TOOL_FILE: &str = r#"
word: hello
tools:
  - class_name: my.checker.Checker
    config: {type: native, scale: 5e-1, note: "${word} ${oc.env:FERL_NEVER_SET,you}"}
    tool_schema:
      type: function
      function:
        description: Checks an answer.
        name: check
        parameters:
          type: object
          properties: {answer: {description: The answer., type: string, minLength: 1}}
"#;

#[test]
fn a_class_tool_is_created_executed_and_released_for_each_call() {
    let mut project = Project::new();
    project.write("my/checker.py", CLASS_TOOL);
    project.write("tools.yaml", TOOL_FILE);
    project.setup.tool_config_path = Some("tools.yaml".into());
    let hosts = project.start();
    // In the order of verl's models, with other keys after theirs: it is the prompt's text.
    assert_eq!(
        hosts.catalogue().tools[0].to_string(),
        r#"{"type":"function","function":{"name":"check","description":"Checks an answer.","parameters":{"type":"object","properties":{"answer":{"type":"string","description":"The answer.","minLength":1}}}}}"#
    );

    let row = json!({"tools_kwargs": {"check": {"create_kwargs": {"truth": "7"}}, "other": null}});
    let episode = hosts.episode(object(row));
    let messages = [json!({"role": "assistant", "content": "hm"})];
    let check = |arguments| wait(episode.tool("check", object(arguments), &messages));
    assert_eq!(check(json!({"answer": "6"})).unwrap().reward, Some(0.0));
    let failure = check(json!({})).unwrap_err();
    assert_eq!(last_line(&failure), "KeyError: 'answer'");
    assert_mentions(&failure, &["checker.py\", line"]);
    assert!(!failure.detail.contains("_host"), "{failure}");
    let expected = ToolResult {
        content: "1 open, hm, hello you".into(),
        reward: Some(0.5),
        extra_fields: object(json!({"tried": ["6", "7"]})),
    };
    assert_eq!(check(json!({"answer": "7"})), Ok(expected));
}

#[test]
fn a_function_tool_may_return_any_of_verls_shapes() {
    let project = Project::with_tools(
        r#"
from verl.tools.schemas import ToolResponse
def fail(): raise ValueError("one\ntwo")

@function_tool("python")
def evaluate(code: str):
    """Evaluates.

    Args:
        code: An expression.
    """
    return eval(code)
"#,
    );
    let hosts = project.start();
    let episode = hosts.episode(Map::new());
    let run = |code: &str| wait(episode.tool("python", object(json!({"code": code})), &[]));
    for (code, text, reward) in [
        ("'é'", "é", 0.0),
        ("{'a': 'é'}", r#"{"a": "é"}"#, 0.0),
        ("[1, None]", "[1, None]", 0.0),
        ("ToolResponse()", "", 0.0),
        ("ToolResponse(text='x'), 2", "x", 2.0),
        ("'x', None, {}", "x", 0.0),
        (r"'\ud800'", "?", 0.0),
        ("[{'type': 'video', 'video': 'a'}]", "[{'type': 'video', 'video': 'a'}]", 0.0),
    ] {
        let result = run(code).unwrap();
        assert_eq!(
            (result.content.as_str().unwrap(), result.reward),
            (text, Some(reward)),
            "{code}"
        );
    }
    for (code, kind, told) in [
        ("1, 2, 3, 4", FailureKind::Invalid, "not (response, reward, metrics)"),
        ("'x', float('nan')", FailureKind::Invalid, "not a finite number"),
        ("ToolResponse(image=[1])", FailureKind::Invalid, "the image is unusable"),
        ("fail()", FailureKind::Exception, "ValueError: one two"),
        ("sys.exit(3)", FailureKind::Exception, "SystemExit: 3"),
        ("next(iter([]))", FailureKind::Exception, "StopIteration"),
    ] {
        let failure = run(code).unwrap_err();
        assert_eq!(failure.kind, kind, "{failure}");
        assert_mentions(last_line(&failure), &[told]);
    }
    let failure = wait(call(&hosts, "python", json!({"cod": "1"}))).unwrap_err();
    assert_mentions(last_line(&failure), &["TypeError", "'cod'"]);
}

#[test]
fn each_message_is_sent_to_a_process_once() {
    let mut project = Project::new();
    let source = "import os
from verl.tools.base_tool import BaseTool
seen = {}
class Count(BaseTool):
    async def execute(self, instance_id, parameters, agent_data):
        if parameters:
            os._exit(1)
        seen.update({id(message): message for message in agent_data.messages})
        return f'{len(seen)} {len(agent_data.messages)} {agent_data.assistant_turns}', 0, {}";
    project.write("mine.py", source);
    let entry = "tools: [{class_name: mine.Count, \
                 tool_schema: {type: function, function: {name: count, description: Counts.}}}]";
    project.setup.tool_config_path = Some(project.write("tools.yaml", entry));
    let hosts = project.start();
    let messages = vec![json!({"role": "assistant", "content": ""}); 50];
    let episode = hosts.episode(object(json!({"raw_prompt": messages[..2]})));
    for count in 2..=50 {
        if count == 30 {
            wait(episode.tool("count", object(json!({"die": 1})), &messages[..30])).unwrap_err();
        }
        let counted = wait(episode.tool("count", Map::new(), &messages[..count])).unwrap();
        assert_eq!(counted.content, format!("{count} {count} {}", count - 2));
    }
}

#[test]
fn many_blocking_calls_run_at_once() {
    let project = Project::with_tools(
        r#"
everyone = threading.Barrier(128)

@function_tool
def meet():
    """Returns once 64 calls of each tool are waiting."""
    return everyone.wait()

@function_tool
async def meet_in_thread():
    """The same, in asyncio's own pool."""
    return await asyncio.to_thread(everyone.wait)
"#,
    );
    let hosts = project.start();
    let names = ["meet", "meet_in_thread"].repeat(64);
    let places = wait(join_all(names.iter().map(|name| call(&hosts, name, json!({})))));
    let mut places: Vec<usize> = places.into_iter().map(|p| p.unwrap().parse().unwrap()).collect();
    places.sort();
    assert_eq!(places, Vec::from_iter(0..128));
}

#[test]
fn episodes_are_spread_over_processes_that_end_with_the_driver() {
    let mut project =
        Project::with_tools("@function_tool\ndef pid():\n 'Its id.'\n return os.getpid()");
    project.limits.processes = 2;
    let hosts = project.start();
    let episodes: Vec<_> = (0..4).map(|_| hosts.episode(Map::new())).collect();
    let pids = || -> Vec<_> {
        episodes
            .iter()
            .map(|e| text(wait(e.tool("pid", Map::new(), &[])).unwrap().content))
            .collect()
    };
    let first = pids();
    assert!(first[0] != first[1] && first[..2] == first[2..], "{first:?}");
    assert_eq!(pids(), first);
    drop((hosts, episodes));
    first.iter().for_each(|pid| assert_ends(pid));
}

#[test]
fn an_interaction_is_started_once_and_finalised() {
    let mut project = Project::new();
    project.write(
        "users.py",
        r#"
from verl.interactions.base import BaseInteraction

class Brief(BaseInteraction):
    async def generate_response(self, instance_id, messages, **kwargs):
        return True, self.name, None, None

class TutorInteraction(BaseInteraction):
    tries = {}

    async def start_interaction(self, instance_id=None, ground_truth=None, **kwargs):
        self.tries[instance_id] = 0
        return instance_id

    async def generate_response(self, instance_id, messages, ground_truth, **kwargs):
        self.tries[instance_id] += 1
        right = messages[-1]["content"] == ground_truth
        return right, self.config["hint"], right, {"tries": self.tries[instance_id]}

    async def finalize_interaction(self, instance_id, **kwargs):
        with open("finalised", "w") as file:
            file.write(str(self.tries.pop(instance_id)))
"#,
    );
    project.setup.interaction_config_path = Some(project.write(
        "users.yaml",
        "interaction:\n- {class_name: users.TutorInteraction, config: {hint: Again.}}\n\
         - {name: short, class_name: users.Brief, config: {}}",
    ));
    let hosts = project.start();
    assert_eq!(hosts.catalogue().interactions, ["tutor", "short"]);
    let row = json!({"interaction_kwargs": {"name": "tutor", "ground_truth": "7"}});
    let (tutor, short) = (hosts.episode(object(row)), hosts.episode(Map::new()));
    let messages = ["6", "7"].map(|text| json!({"role": "assistant", "content": text}));
    let say = |count: usize| wait(tutor.interact("tutor", &messages[..count]));
    let turn = |reward, done, tries: u32| {
        Ok(StepResult {
            content: "Again.".into(),
            reward,
            done,
            info: object(json!({"tries": tries})),
        })
    };
    assert_eq!(say(1), turn(0.0, false, 1));
    assert_eq!(say(2), turn(1.0, true, 2));
    assert_eq!(wait(short.interact("short", &[])).unwrap().content, "short");
    drop((tutor, short, hosts));
    assert_eq!(project.read("finalised"), "2");
}
