"""Sampling on the GPU's path: what the host does in a pass, and what it does without memory."""

import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import ferl
from support import oracle, tiny
from support.callers import PLUGINS
from support.runs import LORA, tokens

FEW = ["data.train_batch_size=2", "actor.ppo_mini_batch_size=2"]
GOES_ON = "sampling ran out of memory, so it goes on with "


def passes(calls) -> list[list]:
    """The calls after each download, up to and with the next."""
    ends = [index + 1 for index, call in enumerate(calls) if call.kind == "download"]
    return [calls[start:end] for start, end in itertools.pairwise(ends)]


def on_the_cpu(gpu, train, *settings):
    gpu.is_used = False
    run = train(*settings, name="cpu")
    gpu.is_used = True
    return run


def assert_same_samples(run, expected, step=1):
    assert tokens(run, step) == tokens(expected, step)
    for ours, theirs in zip(run.samples(step), expected.samples(step), strict=True):
        assert ours["log_probs"] == pytest.approx(theirs["log_probs"], abs=1e-4)


def test_a_steady_pass_is_one_upload_replay_and_download_ahead_of_the_host(gpu, train):
    # The model has padding ids, and every response enters a new block.
    settings = [*FEW, "rollout.ignore_eos=true", "data.max_response_length=36", "rollout.top_p=0.9"]
    train(*FEW, "data.max_response_length=1", name="self-check")
    with gpu.logging(operators=True) as calls:
        run = train(*settings)
    assert_same_samples(run, on_the_cpu(gpu, train, *settings))

    # The prompts' pass draws the first token, and the next pass forks, and captures its graph.
    steady = passes(calls)[1:35]
    assert sum(call.kind == "replay" for call in calls) == 35
    for wait, upload, replay, download in steady:
        # The host reads a pass when the next one's upload and download are already queued.
        assert wait == ("wait", "compute", 2)
        # 8 rows, of 12 words up and 3 numbers down.
        assert (upload, download) == (("upload", "compute", 768), ("download", "compute", 96))
        assert replay.kind == "replay"
    assert [call.name for call in gpu.graphs[-1]].count("sample") == 1


@pytest.mark.parametrize(
    "keys",
    [
        ["rollout.top_k=20", "rollout.top_p=0.9", "rollout.temperature=0.8"],
        [*LORA, "trainer.total_training_steps=2"],
    ],
    ids=["filters", "lora"],
)
def test_tokens_are_those_of_the_cpu(gpu, train, keys):
    run, expected = train(*keys), on_the_cpu(gpu, train, *keys)
    assert gpu.counts["replays"] > 2 * gpu.counts["captures"] > 0
    for step in run.metrics:
        assert_same_samples(run, expected, step)
        assert run.metrics[step]["actor/entropy"] == pytest.approx(
            expected.metrics[step]["actor/entropy"], abs=1e-4
        )
    # Some end on a stop token, past which a token was drawn, and some at the limit.
    assert {response[-1] in tiny.EOS_IDS for response in tokens(run)} == {True, False}


def test_decoding_rows_are_replayed_beside_a_prefill(gpu, train):
    # Sequences come and go, in passes of several sizes.
    settings = ["rollout.max_num_seqs=12", "rollout.max_num_batched_tokens=40"]
    settings += ["data.max_response_length=70"]
    train(*FEW, "data.max_response_length=1", name="self-check")
    with gpu.logging() as calls:
        run = train(*settings)
    assert_same_samples(run, on_the_cpu(gpu, train, *settings))

    def prefills(calls) -> bool:
        return any(call.name == "store_in_cache" and call.size > 16 for call in calls)

    beside = [any(call.kind == "replay" for call in it) for it in passes(calls) if prefills(it)]
    assert sum(beside) >= 3


@pytest.mark.parametrize("is_cramped", [False, True], ids=["kept", "preempted"])
def test_episodes_are_those_of_the_cpu(gpu, train, is_cramped):
    settings = [*FEW, f"rollout.agent.environment={PLUGINS}:Corridor"]
    settings += ["data.max_response_length=150"]
    gpu.free = 0 if is_cramped else gpu.free
    run = train(*settings)
    assert_same_samples(run, on_the_cpu(gpu, train, *settings))
    assert run.metrics[1]["num_turns/max"] > 3
    assert (run.metrics[1]["agent/recomputed_tokens"] > 0) == is_cramped


def test_without_the_sampling_kernel_passes_are_launched_one_by_one(gpu, train, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    gpu.edit = lambda source: source.replace("sampled.log_prob + log_real", "sampled.log_prob")
    run = train(*FEW)
    assert "kernel for sampling failed its self-check" in run.err
    # The self-check's own.
    assert gpu.counts["captures"] == 1
    assert_same_samples(run, on_the_cpu(gpu, train, *FEW))


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_streamed_alternatives_are_those_of_the_cpu(gpu, model, capfd):
    prompt = list(range(40, 75))

    def ask(client, count):
        options = {"max_tokens": 10, "temperature": 0.7, "seed": count, "stream": True}
        chunks = client.completions.create(model="m", prompt=prompt, logprobs=count, **options)
        columns = [c.logprobs for chunk in chunks for c in chunk.choices if c.logprobs]
        return [row for it in columns for row in zip(it.tokens, it.top_logprobs, strict=True)]

    def ask_all():
        deadline = time.monotonic() + 300
        while not (url := capfd.readouterr().out.strip()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                return list(pool.map(lambda count: ask(client, count), [1, 3, 5]))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    def served():
        answers = pool.submit(ask_all)
        assert ferl.cli(["serve", str(model), "--port", "0", "--served-model-name", "m"]) == 0
        return answers.result()

    with ThreadPoolExecutor(4) as pool:
        actual = served()
        assert gpu.counts["replays"] > 5
        gpu.is_used = False
        expected = served()
    for ours, theirs in zip(*map(itertools.chain.from_iterable, (actual, expected)), strict=True):
        assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], abs=1e-4)
    first = oracle.distributions(
        oracle.load(model), {"prompt_ids": prompt, "response_ids": [0]}, 0.7
    )[0]
    likeliest = first[: tiny.VOCABULARY].max().item()
    assert max(actual[2][0][1].values()) == pytest.approx(likeliest, abs=1e-4)


def test_running_out_of_memory_changes_no_token(gpu, train, monkeypatch):
    settings = ["rollout.max_num_seqs=12", "rollout.max_num_batched_tokens=64"]
    expected = on_the_cpu(gpu, train, *settings)
    train(*FEW, "data.max_response_length=1", name="self-check")
    monkeypatch.delenv("RUST_BACKTRACE", raising=False)
    warn = gpu.warn

    def is_out_of_memory(kernel, rows, launches):
        # In a prefill. Then in the capture of a graph, while a pass is in flight.
        if launches["failures"] == 0:
            return kernel == "swiglu" and rows == 64
        return bool(launches["failures"] == 1 and memory.capturing and kernel == "sample")

    with gpu.holding(gpu.total) as memory, gpu.watching(is_out_of_memory) as launches:
        # Before those, another process takes what was free while the pool is being made.
        def free_memory():
            if "failures" not in launches and not warnings:
                memory.capacity = memory.reserved + 1000
            return gpu.total

        def hear(text):
            memory.capacity = gpu.total
            warnings.append(text)
            warn(text)

        warnings = []
        monkeypatch.setattr(gpu, "free_memory", free_memory)
        monkeypatch.setattr(gpu, "warn", hear)
        run = train(*settings)
    assert_same_samples(run, expected)
    pattern = GOES_ON + r"a KV pool of (\d+) tokens(?: and prefills of at most (\d+) tokens)?\n"
    pools, prefills = zip(*re.findall(pattern, run.err), strict=True)
    assert prefills == ("", "32", ""), run.err
    assert int(pools[0]) > int(pools[1]) > int(pools[2])


def test_only_a_sequence_that_never_fits_is_an_error_with_the_figures(gpu, train):
    expected = train(*FEW)
    with gpu.watching(lambda kernel, rows, _: kernel == "sample" and rows > 1):
        run = train(*FEW, name="one by one")
    assert GOES_ON + "at most 1 sequence" in run.err and GOES_ON + "no CUDA graphs" in run.err
    assert_same_samples(run, expected)

    with gpu.watching(lambda kernel, *_: kernel == "sample"):
        run = train(*FEW, name="never", status=1)
    figures = r"one sequence of up to \d+ tokens, whose KV cache takes \d+ kB, does not fit: CUDA"
    assert re.search(figures, run.err)
