"""What counts as a call, for `tool_agent`, for an agent on the `openai` client and for a loop."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from ferl._host.loading import provide_verl
from support import callers, tiny
from support.callers import EPISODES, call

DRAFT = call("echo", text="draft")
TEXT = 'a "</tool_call>" <tool_call> </think>'
REAL = call("echo", text=TEXT)
# What the template writes after the header, what the model says, and the calls that this makes.
CASES = {
    "closed": ("", f"<think>{DRAFT}</think>{REAL}", [TEXT]),
    "opened by the template": ("<think>\n", f"{DRAFT}</think>{REAL}", [TEXT]),
    "never closed": ("<think>\n", DRAFT, []),
}
PLUGINS = '''
import json
import openai
from verl.tools.function_tool import function_tool

@function_tool
def echo(text: str) -> str:
    """Notes a text.

    Args:
        text: Any.
    """
    with open("echoes.jsonl", "a") as file:
        print(json.dumps(text), file=file)
    return "Noted."

def agent(row, base_url):
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    tools = [{"type": "function", "function": {"name": "echo"}}]
    ask = {"model": "m", "messages": row["raw_prompt"], "tools": tools}
    for header in ["Host", "Origin"]:
        try:
            client.chat.completions.create(**ask, extra_headers={header: "site.example"})
        except openai.PermissionDeniedError:
            continue
        raise AssertionError(f"a foreign {header} was served")
    for chunk in client.chat.completions.create(**ask, stream=True):
        for call in chunk.choices[0].delta.tool_calls or []:
            echo(**json.loads(call.function.arguments))
    return 1.0
'''
TOOL_AGENT = [
    "rollout.multi_turn.function_tool_path=echoes.py",
    "rollout.agent.default_agent_loop=tool_agent",
]
CLIENT = ["rollout.agent.function=echoes.py:agent"]


@pytest.mark.parametrize(
    ("case", "agent"),
    [*((case, TOOL_AGENT) for case in CASES), ("opened by the template", CLIENT)],
    ids=[*CASES, "gateway"],
)
def test_only_the_call_after_the_reasoning_runs(train, tmp_path, case, agent):
    opening, said, expected = CASES[case]
    model = callers.write_model(tmp_path / "scripted", "qwen3", [said])
    template = callers.SHOWS_CALLS.replace("assistant\\n'", f"assistant\\n' + {opening!r}")
    (model / "chat_template.jinja").write_text(template)
    tokenizer = tiny.load_tokenizer(model)
    [newline], phrase = tokenizer.encode("\n"), tiny.VOCABULARY
    tiny.write_script(model, {newline: phrase, phrase: tokenizer.eos_token_id})
    (tmp_path / "echoes.py").write_text(PLUGINS)
    (log := tmp_path / "echoes.jsonl").touch()

    limits = ["rollout.multi_turn.max_assistant_turns=2", "rollout.agent.num_workers=1"]
    run = train(*EPISODES, *agent, *limits, f"model.path={model}")
    assert list(map(json.loads, log.read_text().splitlines())) == expected * len(run.samples())
    assert run.metrics[1]["agent/malformed_calls"] == 0


@pytest.mark.parametrize(
    ("opening", "said", "expected"),
    [
        *CASES.values(),
        ("", f"{DRAFT}</think>{REAL}", [TEXT]),
        ("", f"{REAL}<think>{DRAFT}", [TEXT]),
        ("", f'<tool_call>{{"name": "echo}}</tool_call>{REAL}{REAL}', [TEXT, TEXT]),
        pytest.param("", '<tool_call>"' * 50_000, [], id="endless"),
    ],
)
def test_a_custom_loops_parser_agrees(opening, said, expected):
    provide_verl()
    from verl.experimental.agent_loop.tool_parser import ToolParser

    tokenizer = SimpleNamespace(
        decode=lambda ids: said,
        chat_template="any",
        apply_chat_template=lambda *_, **__: f"assistant\n{opening}",
    )
    parser = ToolParser.get_tool_parser("hermes", tokenizer)
    text, calls = asyncio.run(parser.extract_tool_calls([]))
    assert [json.loads(each.arguments)["text"] for each in calls] == expected
    assert (DRAFT in text) == (DRAFT in said) and REAL not in text
