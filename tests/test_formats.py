"""A format other than Hermes from end to end: gpt-oss's, in which a result needs its call."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer

from ferl._host.agents import loops
from ferl._host.loading import provide_verl
from support import callers, tiny
from support.callers import EPISODES

HARMONY = Path(__file__).parents[1] / "crates/data/testdata/harmony.jinja"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SAID = THOUGHT + ' to=functions.echo<|channel|>commentary json<|message|>{"text": "<|call|>"}'
SPECIAL = ["<|start|>assistant", "<|call|>"]
AGENTS = '''
import openai
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.function_tool import function_tool

TOOLS = [{"type": "function", "function": {"name": "echo"}}]

@function_tool
def echo(text: str) -> str:
    """Repeats a text.

    Args:
        text: Any.
    """
    return text

def client(row, base_url):
    api = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0).chat.completions
    said = api.create(model="m", messages=row["raw_prompt"], tools=TOOLS).choices[0].message
    assert (said.reasoning_content, said.content) == ("Hm.", None)
    [call] = said.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": call.function.arguments[9:-2]}
    api.create(model="m", messages=[*row["raw_prompt"], said.model_dump(), result], tools=TOOLS)
    return 1.0

class Loop(AgentLoopBase):
    async def run(self, sampling_params, raw_prompt, **row):
        parser = ToolParser.get_tool_parser(self.rollout_config.multi_turn.format, self.tokenizer)
        params = sampling_params | {"stop_token_ids": parser.stop_token_ids}
        prompt = await self.ct_build_initial_tokens(raw_prompt, TOOLS)
        ids = (await self.server_manager.generate("a", prompt, params)).token_ids
        _, [call] = await parser.extract_tool_calls(ids)
        calls = [{"function": {"name": call.name, "arguments": {}}}]
        before = [*raw_prompt, {"role": "assistant", "content": "", "tool_calls": calls}]
        after = [*before, {"role": "tool", "content": call.arguments[10:-2]}]
        merged, mask, _ = await self.ct_merge_context_msg(before, after, prompt + ids, [1] * 2)
        ids = (await self.server_manager.generate("a", merged.token_ids, params)).token_ids
        response, mask = merged.token_ids[len(prompt) :] + ids, mask + [1] * 2
        return AgentLoopOutput(prompt_ids=prompt, response_ids=response, response_mask=mask)
'''


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """After each header it says `SAID`, and then `<|call|>`, which its configs do not declare."""
    folder = callers.write_model(tmp_path_factory.mktemp("harmony"), "qwen3", [SAID, *SPECIAL])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(HARMONY.read_text())
    said, header, stop = map(tokenizer.token_to_id, [SAID, *SPECIAL])
    tiny.write_script(folder, {header: said, said: stop})
    return folder


@pytest.mark.parametrize(
    "agent",
    ["tool_agent", *(pytest.param(it, marks=pytest.mark.slow) for it in ["client", "loop"])],
)
def test_the_template_decides_and_the_result_follows_the_call(train, tmp_path, model, agent):
    (tmp_path / "agents.py").write_text(AGENTS)
    targets = {"client": "agents.py:client", "loop": "agents.py:Loop"}
    listed = [{"name": name, "_target_": target} for name, target in targets.items()]
    (tmp_path / "loops.yaml").write_text(json.dumps(listed))
    own = "rollout.agent.agent_loop_config_path=loops.yaml"
    run = train(
        *EPISODES,
        "rollout.multi_turn.function_tool_path=agents.py" if agent == "tool_agent" else own,
        f"rollout.agent.default_agent_loop={agent}",
        "rollout.multi_turn.max_assistant_turns=2",
        "rollout.agent.num_workers=1",
        f"model.path={model}",
    )
    assert "gpt-oss, as in the chat template" in run.err and "rewrit" not in run.err
    tokenizer = tiny.load_tokenizer(model)
    result = "<|start|>functions.echo to=assistant<|channel|>commentary<|message|><|call|><|end|>"
    expected = f"{SAID}<|call|>{result}<|start|>assistant{SAID}<|call|>"
    for sample in run.samples():
        assert tokenizer.decode(sample["response_ids"]) == expected
        # The result only spells the stop token.
        assert sample["response_ids"].count(tokenizer.convert_tokens_to_ids("<|call|>")) == 2


def test_a_custom_loops_parser_takes_the_schemas_and_leaves_the_stop_token(model):
    provide_verl()
    from verl.experimental.agent_loop.tool_parser import ToolParser

    tokenizer = tiny.load_tokenizer(model)
    parameters = {"properties": {"n": {"type": "integer"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    ids = tokenizer.encode(f"So<tool_call><function=f><parameter=n>2{tokenizer.eos_token}")
    parser = ToolParser.get_tool_parser("qwen3_coder", tokenizer)
    text, [call] = asyncio.run(parser.extract_tool_calls(ids, tools))
    assert (text, call.name, call.arguments) == (f"So{tokenizer.eos_token}", "f", '{"n": 2}')
    with pytest.raises(ValueError, match="choose one of hermes"):
        ToolParser.get_tool_parser("qwen", tokenizer)


@pytest.mark.parametrize("thinks", [False, True])
def test_a_custom_loops_parser_follows_the_templates_arguments(model, thinks):
    provide_verl()
    from verl.experimental.agent_loop.tool_parser import ToolParser

    template = "<think>{% if enable_thinking is false %}</think>{% endif %}"
    data = {"max_prompt_length": 1, "max_response_length": 1, "apply_chat_template_kwargs": {}}
    settings = {"model": {"custom_chat_template": template}, "actor": {}, "rollout": {}}
    setup = {
        "settings": settings | {"data": data},
        "template_arguments": {"enable_thinking": thinks, "continue_final_message": True},
        "template_date": None,
        "tokenizer_folder": str(model),
        "vision": None,
    }
    tokenizer = loops.arguments(SimpleNamespace(), setup, [])["tokenizer"]
    ids = tokenizer.encode("<tool_call><function=f></function></tool_call>")
    parser = ToolParser.get_tool_parser("qwen3_coder", tokenizer)
    _, calls = asyncio.run(parser.extract_tool_calls(ids))
    assert [call.name for call in calls] == ([] if thinks else ["f"])
