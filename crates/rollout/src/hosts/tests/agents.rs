//! Environments, functions and custom loops.

use std::sync::Mutex;

use futures_util::future::join;
use tokio::sync::Barrier;

use super::*;

#[test]
fn an_environment_keeps_to_one_thread_and_is_closed() {
    let mut project = Project::new();
    project.write(
        "game.py",
        r#"
import sqlite3, numpy as np

class Counter:
    def __init__(self, goal):
        self.goal = goal
        self.db = sqlite3.connect(":memory:")

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        self.count = options["start"]
        return f"seed {seed}", {}

    def step(self, action):
        if action == "old":
            return "x", 0, False, {}
        (self.count,) = self.db.execute("select ? + ?", (self.count, int(action))).fetchone()
        return str(self.count), np.float32(0.5), np.bool_(self.count == self.goal), self.count > 9, {"n": np.int64(1)}

    def close(self):
        self.db.close()
        open("closed", "a").write("x")

class Echo:
    async def reset(self, seed, options):
        return "ready"

    async def step(self, action):
        return action, 1, True, False, {}
"#,
    );
    project.setup.environment = Some("game.py:Counter".into());
    project.setup.kwargs = object(json!({"goal": 5}));
    project.setup.agent_loop_config_path =
        Some(project.write("agents.yaml", "- {name: echo, _target_: game.Echo}"));
    let hosts = project.start();
    let kinds = ["echo", "environment"].map(|name| (name.to_owned(), AgentKind::Environment));
    assert_eq!(hosts.catalogue().agents, kinds);

    let (game, echo) = (hosts.episode(object(json!({"start": 2}))), hosts.episode(Map::new()));
    assert_eq!(wait(game.reset("environment", (1 << 40) + 7)).unwrap().content, "seed 7");
    let info = object(json!({"n": 1}));
    assert_eq!(
        wait(game.step("1")),
        Ok(StepResult { content: "3".into(), reward: 0.5, done: false, info })
    );
    assert!(wait(game.step("2")).unwrap().done, "terminated");
    assert!(wait(game.step("9")).unwrap().done, "truncated");
    assert_mentions(wait(game.step("old")).unwrap_err(), &["invalid", "terminated, truncated"]);
    assert_eq!(wait(echo.reset("echo", 0)).unwrap().content, "ready");
    assert_eq!(wait(echo.step("hi")).unwrap().content, "hi");
    drop((game, echo, hosts));
    assert_eq!(project.read("closed"), "x");
}

#[test]
fn a_function_returns_a_reward_and_is_cancelled_with_its_future() {
    let mut project = Project::new();
    project.write(
        "agent.py",
        r#"
import asyncio

async def solve(row, base_url, bonus):
    if "wait" in row:
        try:
            open("waiting", "w").close()
            await asyncio.sleep(3600)
        finally:
            open("cancelled", "w").close()
    return row.get("score") and {"score": row["score"] + bonus, "url": base_url}
"#,
    );
    project.setup.function = Some("agent:solve".into());
    project.setup.kwargs = object(json!({"bonus": 1}));
    let hosts = project.start();
    let run = async |row| hosts.episode(object(row)).run_function("function", "there").await;
    let reward = wait(run(json!({"score": 2}))).unwrap();
    assert_eq!((reward.value, &reward.fields["url"]), (3.0, &json!("there")));
    assert_eq!(wait(run(json!({}))).unwrap_err().kind, FailureKind::Skipped);

    let mut waiting = Box::pin(run(json!({"wait": true})));
    assert!(futures_util::FutureExt::now_or_never(&mut waiting).is_none());
    eventually("it waits", || project.path("waiting").exists());
    drop(waiting);
    eventually("it is cancelled", || project.path("cancelled").exists());
}

#[test]
fn a_functions_clock_stands_still_while_sampling_is_paused() {
    let mut project = Project::new();
    let source = "import asyncio\nasync def solve(row, _): return await asyncio.sleep(row['s'], 1)";
    project.write("agent.py", source);
    project.setup.function = Some("agent:solve".into());
    project.limits.episode_timeout_s = 0.4;
    let hosts = project.start();
    let run = async |row| hosts.episode(object(row)).run_function("function", "there").await;
    hosts.is_paused.send_replace(true);
    let (outlasting, endless) = wait(join(
        async {
            let outcome = run(json!({"s": 1})).await;
            hosts.is_paused.send_replace(false);
            outcome
        },
        run(json!({"s": 3600})),
    ));
    assert_eq!(outlasting.unwrap().value, 1.0);
    assert_eq!(endless.unwrap_err().kind, FailureKind::Timeout);
}

const LOOPS: &str = r#"
import asyncio
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.utils.profiler import simple_timer

class Current(AgentLoopBase):
    def __init__(self, *args, tools, reply, **kwargs):
        super().__init__(*args, **kwargs)
        self.reply = reply

    async def run(self, sampling_params, **kwargs):
        messages, metrics = list(kwargs["raw_prompt"]), {}
        prompt = await self.ct_build_initial_tokens(messages)
        with simple_timer("generate_sequences", metrics):
            generate = lambda: self.server_manager.generate(
                request_id="a", prompt_ids=prompt, sampling_params=sampling_params, image_data=None)
            first, _ = await asyncio.gather(generate(), generate())
        merged, mask, _ = await self.ct_merge_assistant_token(prompt, first.token_ids, [])
        parser = ToolParser.get_tool_parser("hermes", self.tokenizer)
        text, calls = await parser.extract_tool_calls(first.token_ids)
        messages.append({"role": "assistant", "content": text.removesuffix("$")})
        longer = [*messages, {"role": "user", "content": self.reply.text}]
        merged, mask, _ = await self.ct_merge_context_msg(messages, longer, merged.token_ids, mask)
        full = self.tokenizer.apply_chat_template(longer, add_generation_prompt=True, return_dict=False)
        assert merged.token_ids == full, (merged.token_ids, full)
        return AgentLoopOutput(
            prompt_ids=prompt, response_ids=merged.token_ids[len(prompt):], response_mask=mask,
            reward_score=sum(first.log_probs), num_turns=3, metrics=metrics,
            extra_fields={"limit": self.rollout_config.response_length, "calls": calls})

@register("older")
class Older(AgentLoopBase):
    @classmethod
    def init_class(cls, config, tokenizer, processor, **kwargs):
        if not cls._class_initialized:
            cls._class_initialized = True
            cls.limit = config.actor_rollout_ref.rollout.prompt_length

    async def run(self, sampling_params, raw_prompt, **kwargs):
        ids = await self.apply_chat_template(raw_prompt, remove_system_prompt=True)
        text = await self.loop.run_in_executor(None, self.tokenizer.decode, ids)
        await self.server_manager.generate("b", ids, {"text": text, "limit": self.limit})
"#;

#[test]
fn custom_loops_for_old_and_new_verl_get_tokens_from_the_driver() {
    let mut project = Project::new();
    let vocabulary: Map<_, _> =
        "$^\nabsu?".chars().map(String::from).zip((0..).map(Value::from)).collect();
    let end = json!({"id": 0, "content": "$", "special": true, "single_word": false,
                     "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = json!({"version": "1.0", "added_tokens": [end], "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    project.write("model/tokenizer.json", &tokenizer.to_string());
    let config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "$"});
    project.write("model/tokenizer_config.json", &config.to_string());
    project.setup.tokenizer_folder = project.path("model");
    project.setup.settings["model"]["custom_chat_template"] = json!(
        "^s{% for m in messages %}^{{ m.role[0] + m.content + '$\n' }}{% endfor %}\
         {% if add_generation_prompt %}^a{% endif %}"
    );
    project.write("loops.py", LOOPS);
    project.setup.agent_loop_config_path = Some(
        project
            .write("loops.yaml", "- {name: current, _target_: loops.Current, reply: {text: bb}}"),
    );
    let hosts = project.start();
    let kinds = ["current", "older"].map(|name| (name.to_owned(), AgentKind::Loop));
    assert_eq!(hosts.catalogue().agents, kinds);
    let episode =
        || hosts.episode(object(json!({"raw_prompt": [{"role": "user", "content": "b"}]})));

    let both = Barrier::new(2);
    let generate = async |request: GenerateRequest| {
        assert_eq!(request.sampling_params["top_p"], 0.5);
        both.wait().await;
        Ok(TokenOutput {
            token_ids: vec![4, 0],
            log_probs: vec![-0.5, -0.25],
            ..Default::default()
        })
    };
    let expected = LoopOutput {
        prompt_ids: vec![1, 5, 1, 6, 4, 0, 2, 1, 3],
        response_ids: vec![4, 0, 2, 1, 6, 4, 4, 0, 2, 1, 3],
        response_mask: (0..11).map(|position| position < 2).collect(),
        images: Vec::new(),
        reward_score: Some(-0.75),
        num_turns: 3,
        extra_fields: object(json!({"limit": 512, "calls": []})),
    };
    assert_eq!(wait(episode().run_loop("current", json!({"top_p": 0.5}), generate)), Ok(expected));

    let asked = Mutex::new(Map::new());
    let refuse = async |request: GenerateRequest| {
        *asked.lock().unwrap() = request.sampling_params;
        Err("too long".into())
    };
    let failure = wait(episode().run_loop("older", json!({}), refuse)).unwrap_err();
    assert_eq!(last_line(&failure), "ValueError: too long");
    assert_eq!(*asked.lock().unwrap(), object(json!({"text": "^ub$\n^a", "limit": 512})));
}
