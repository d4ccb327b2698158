//! Mistakes in plug-ins and their files.

use super::*;

#[test]
fn every_problem_is_reported_at_once_with_its_place() {
    let mut project = Project::with_tools("@function_tool\ndef bare(x: int):\n 'No Args.'");
    project.write("broken.py", "x = 1\nimport no_such_package");
    project.write(
        "mine.py",
        r#"
from verl.tools.base_tool import BaseTool
class Lookup(BaseTool): pass
class Game:
    def reset(self): pass
    def step(self, action): pass
async def agent(row): pass
"#,
    );
    let schema = "{type: function, function: {name: twice, description: Looks.}}";
    project.setup.tool_config_path = Some(project.write(
        "tools.yaml",
        &format!(
            "tools:
            - {{class_name: nowhere.Tool}}
            - {{class_name: mine.Lookip}}
            - {{class_name: broken.Tool}}
            - {{class_name: mine.Lookup, tool_schema: {{type: function, function: {{name: a}}}}}}
            - {{class_name: mine.Lookup}}
            - {{class_name: mine.Lookup, tool_schema: {schema}}}
            - {{class_name: mine.Lookup, tool_schema: {schema}}}
            - {{class_name: verl.tools.search_tool.SearchTool}}
            - {{mcp: {{comand: x}}}}"
        ),
    ));
    project.setup.interaction_config_path = Some("absent.yaml".into());
    project.setup.agent_loop_config_path = Some(project.write("loops.yaml", "name: not a list"));
    project.setup.environment = Some("mine.py:Game".into());
    project.setup.function = Some("mine:agent".into());
    let expected: [&[&str]; _] = [
        &["tools.yaml, entry 1", "no module `nowhere`", "working directory"],
        &["entry 2", "`Lookip`", "Lookup"],
        &["broken.py, line 2", "no_such_package", "install"],
        &["entry 4", "function.description: Field required"],
        &["entry 5", "no tool_schema"],
        &["entry 7", "`twice` is used twice"],
        &["entry 8", "verl.tools.search_tool", "copy the class"],
        &["entry 9", "unknown key, `comand`"],
        &["my_tools.py, line 3", "`x`", "Args:"],
        &["absent.yaml", "No such file"],
        &["loops.yaml", "no list", "_target_"],
        &["rollout.agent.environment", "Game.reset(self, seed, options)"],
        &["rollout.agent.function", "agent(row, base_url"],
    ];
    let error = project.refusal();
    assert_eq!(error.problems().len(), expected.len(), "{error}");
    for (problem, parts) in error.problems().iter().zip(expected) {
        assert_mentions(problem, parts);
    }
}

#[test]
fn a_process_that_dies_while_it_loads_is_reported() {
    let refusal = Project::with_tools("os._exit(4)").refusal();
    assert_mentions(refusal, &["exited with status 4 while it loaded the plug-ins"]);
}

#[test]
fn a_file_that_is_named_by_path_and_by_module_is_run_once() {
    let mut project = Project::new();
    let source = "from verl.tools.function_tool import function_tool
open('runs', 'a').write('x')
@function_tool
def tool(): 'Does nothing.'
def agent(row, base_url): pass";
    project.setup.function_tool_path = Some(project.write("my/plugins.py", source));
    project.setup.function = Some("my.plugins:agent".into());
    project.start();
    assert_eq!(project.read("runs"), "x");

    project.write("other.py", "from my.plugins import agent");
    project.setup.function = Some("other:agent".into());
    assert_eq!(tool_names(&project.start()), ["tool"]);
}

#[test]
fn a_typing_mistake_in_a_plugin_file_is_named_and_prose_is_none() {
    let mut project = Project::new();
    project.setup.tool_config_path = Some("tools.yaml".into());
    for (entry, cause) in [
        ("{a: 1, a: 2}", "`tools.a` is given twice"),
        ("{a:1}", "`a:...` is read as a key without a value"),
        ("a\u{a0}: 1", "no-break"),
        ("a: “b”", "curly quotes"),
        ("a: b: c", "is not valid YAML"),
    ] {
        project.write("tools.yaml", &format!("tools:\n- {entry}\n"));
        assert_mentions(project.refusal(), &["tools.yaml, line 2", cause]);
    }
    project.write("tools.yaml", "tools: []\na: “A” or “B”\nb: Réponse:\u{a0}42");
    assert!(tool_names(&project.start()).is_empty());
}
