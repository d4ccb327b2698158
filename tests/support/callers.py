"""Tiny random models that call tools, because some of their tokens spell a whole call."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from support import oracle, tiny

PLUGINS = Path(__file__).with_name("turn_plugins.py")
TOOLS = [
    f"rollout.multi_turn.function_tool_path={PLUGINS}",
    "rollout.agent.default_agent_loop=tool_agent",
]
EPISODES = ["data.max_prompt_length=2500", "data.max_response_length=300"]
SHOWS_TOOLS = "{%- if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}\n"
# Like most real templates, this one reads the calls of an assistant's message.
SHOWS_CALLS = """\
{%- if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def call(name: str, **arguments) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


SUMS = [call("add", a=a, b=b) for a in range(8) for b in range(8)]
THOUGHTS = [f"<think>{number}</think>" for number in range(64)]


def write_model(folder: Path, family: str, phrases: list[str], **options) -> Path:
    """Each of `phrases` is one token, about as likely as any other."""
    tiny.write_model(folder, family, vocab_size=tiny.VOCABULARY + len(phrases), **options)
    return add_phrases(folder, family, phrases)


def add_phrases(folder: Path, family: str, phrases: list[str]) -> Path:
    """Gives the tokenizer a token for each phrase, and a template that shows the tools."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = SHOWS_TOOLS + (tiny.TEMPLATES / f"{family}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    return folder


def doubter(folder: Path) -> list[str]:
    """The settings of a user who keeps asking, for a command that runs in `folder`."""
    entry = {"name": "doubter", "class_name": "support.turn_plugins.Doubter", "config": {}}
    (folder / "support").symlink_to(PLUGINS.parent)
    (folder / "interactions.yaml").write_text(json.dumps({"interaction": [entry]}))
    return [
        "rollout.multi_turn.interaction_config_path=interactions.yaml",
        "rollout.agent.default_agent_loop=tool_agent",
    ]


def assert_grpo_step(run, model: Path, temperature=1.0) -> None:
    """The first step, redone from its rollout file to the tolerances of a single turn."""
    samples, actor = run.samples(), oracle.Learner(oracle.load(model))
    assert max(len(oracle.turns(sample)) for sample in samples) > 1
    oracle.assert_log_probs(actor.model, samples, temperature)
    oracle.update_actor(actor, oracle.with_grpo_advantages(samples), temperature=temperature)
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))
