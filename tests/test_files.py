"""Datasets and plug-in files as people save them, from the file to the reward function."""

import json

import pytest

from ferl._host.agents.files import read_entries
from support import callers, tiny
from support.data import make_row, write_rows

ECHO = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": 0, "truth": repr(ground_truth), "info": extra_info}
"""
MESSAGES = [{"role": "user", "content": "Ça va, 世界?"}]


@pytest.fixture
def echo(train, tmp_path):
    """Trains on one row from each file, and gives what the reward function saw of each."""
    (tmp_path / "echo.py").write_text(ECHO)

    def run(*files):
        return train(
            f"data.train_files=[{','.join(map(str, files))}]",
            f"data.train_batch_size={len(files)}",
            f"actor.ppo_mini_batch_size={len(files)}",
            "data.shuffle=false",
            "custom_reward_function.path=echo.py",
        ).samples()[::4]

    return run


@pytest.fixture
def parquet(tmp_path):
    return lambda name, **columns: write_rows(tmp_path / f"{name}.parquet", [columns])


def test_a_prompt_is_messages_text_or_json_and_never_null(echo, parquet, train, model):
    forms = {"list": MESSAGES, "text": MESSAGES[0]["content"], "json": json.dumps(MESSAGES)}
    samples = echo(*(parquet(name, prompt=prompt) for name, prompt in forms.items()))
    ids = tiny.load_tokenizer(model).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert [sample["prompt_ids"] for sample in samples] == [ids["input_ids"]] * 3

    refused = train(f"data.train_files={parquet('null', prompt=None)}", name="null", status=1)
    assert "null.parquet, row 1: column `prompt` is null" in refused.err


def test_extra_info_reaches_the_function_as_a_mapping(echo, parquet, train):
    forms = {"struct": {"index": 3}, "json": '{"index": 3}', "null": None}
    files = [parquet(name, prompt="q", extra_info=info) for name, info in forms.items()]
    samples = echo(*files, parquet("absent", prompt="q"))
    assert [sample["info"].get("index") for sample in samples] == [3, 3, None, None]

    bad = parquet("bad", prompt="q", extra_info="{index: 3}")
    refused = train(f"data.train_files={bad}", name="bad", status=1)
    assert "bad.parquet, row 1: column `extra_info` is text but not valid JSON" in refused.err


def test_a_tools_schema_counts_towards_the_prompts_length(train, tmp_path):
    model = callers.write_model(tmp_path / "caller", "qwen2", callers.SUMS)
    tokenizer = tiny.load_tokenizer(model)
    (tmp_path / "tool.py").write_text(
        "from verl.tools.function_tool import function_tool\n"
        f"@function_tool\ndef {'z' * 20}():\n    'Nothing.'\n"
    )
    tools = [{"function": {"name": "z" * 20}}]

    def length(question, **options):
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        return len(text["input_ids"])

    template = callers.SHOWS_TOOLS + (
        "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role != 'user' }}{% endfor %}"
    )
    (model / "chat_template.jinja").write_text(template)
    tokenizer.chat_template = template
    short, long = "~" * 10, "~" * 30
    assert [length(long), length(long, tools=tools), length(short, tools=tools)] == [30, 50, 30]

    def check(questions, status):
        rows = [make_row(0, [{"role": "user", "content": question}]) for question in questions]
        return train(
            "--dry-run",
            f"model.path={model}",
            f"data.train_files={write_rows(tmp_path / 'rows.parquet', rows)}",
            "data.val_files=[]",
            "data.max_prompt_length=32",
            "data.filter_overlong_prompts=true",
            "rollout.multi_turn.function_tool_path=tool.py",
            "rollout.agent.default_agent_loop=tool_agent",
            status=status,
        ).err

    assert "2 dropped" in check([long, *[short] * 4, long], status=0)
    assert "dropped all 4 rows; the shortest has 50" in check([long] * 4, status=1)


def test_each_ground_truth_keeps_its_type(echo, parquet, tmp_path):
    (tmp_path / "excel.csv").write_text('\ufeffPrompt;Answer\r\n"a; b";018\r\n', encoding="utf-8")
    samples = echo(
        parquet("integer", prompt="q", reward_model={"ground_truth": 18}),
        parquet("text", prompt="q", reward_model={"ground_truth": "18"}),
        write_rows(tmp_path / "float.jsonl", [{"prompt": "q", "answer": 18.0}]),
        tmp_path / "excel.csv",
    )
    assert [sample["truth"] for sample in samples] == ["18", "'18'", "18.0", "'018'"]


def test_two_columns_of_csv_serve_a_built_in_scorer_and_sft(train, cli, model, tmp_path):
    (tmp_path / "sums.csv").write_text("prompt,answer\n" + "What is 6 x 7?,42\n" * 4)
    run = train(
        "data.train_files=sums.csv",
        "data.val_files=[]",
        "data.default_data_source=openai/gsm8k",
        "custom_reward_function.path=null",
    )
    assert {(sample["gts"], sample["score"]) for sample in run.samples()} == {("42", 0)}
    checked = cli(
        "sft",
        "--dry-run",
        f"model.path={model}",
        "data.train_files=sums.csv",
        "data.train_batch_size=4",
        "data.prompt_key=prompt",
        "data.response_key=answer",
    )
    assert "4 conversations" in checked.err


def test_a_plugin_file_has_verls_types(tmp_path):
    file = tmp_path / "tools.yaml"
    text = (
        "tools:\n- &a {since: 2024-02-29, rate: 1e-3, flag: no, 1: .inf}\n- {<<: *a, flag: on}\n---"
    )
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    first = {"since": "2024-02-29", "rate": 0.001, "flag": False, 1: float("inf")}
    assert read_entries(str(file), "tools", "") == [first, first | {"flag": True}]


@pytest.mark.parametrize("text", ["\u201cA\u201d or \u201cB\u201d", "R\u00e9ponse:\u00a042"])
def test_prose_in_a_plugin_file_is_kept(tmp_path, text):
    file = tmp_path / "tools.yaml"
    file.write_text(f"tools:\n- description: {text}\n", encoding="utf-8")
    assert read_entries(str(file), "tools", "") == [{"description": text}]
