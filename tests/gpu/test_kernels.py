"""The CUDA kernels on the host, and the self-check that guards them on a GPU."""

import json

import pytest
from torch.nn.attention.bias import causal_upper_left

from ferl import _native
from ferl._gpu.nvrtc import compile_cubin
from support import oracle
from support.emulator import operators


def failures(is_bf16=True, heads=(4, 2, 16), **attention) -> dict[str, str]:
    verdicts = json.loads(_native.check_kernels(None, is_bf16, heads, **attention))
    assert len(verdicts) == 14
    return {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, str)}


@pytest.mark.parametrize(
    ("is_bf16", "heads"), [(True, (12, 2, 128)), (False, (7, 1, 64))], ids=["bf16", "f32"]
)
def test_every_kernel_matches_its_twin_and_compiles_for_ampere_and_hopper(gpu, is_bf16, heads):
    assert failures(is_bf16, heads) == {}
    assert len(gpu.sources) == 10 and gpu.counts["replays"] == 3
    assert all(gpu.counts[name] > 0 for name in operators.KERNELS) == is_bf16
    for source in gpu.sources:
        for architecture in ["sm_80", "sm_90"]:
            assert compile_cubin(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("heads", [(2, 2, 256), (10, 1, 72)], ids=str)
def test_attention_takes_any_group_and_width(gpu, heads):
    assert failures(heads=heads) == {}


@pytest.mark.parametrize(
    ("is_bf16", "heads", "attention"),
    [
        (True, (2, 1, 96), {"value_width": 72, "window": 128}),
        (False, (2, 2, 32), {"value_width": 40, "window": 128, "soft_cap": 50}),
        pytest.param(True, (2, 2, 32), {"value_width": 136, "window": 9}, marks=pytest.mark.slow),
    ],
    ids=["bf16", "f32", "wide values"],
)
def test_attention_takes_windows_caps_and_values_of_another_width(gpu, is_bf16, heads, attention):
    assert failures(is_bf16, heads, **attention) == {}
    assert gpu.counts["replays"] == 3 and (gpu.counts["_flash_attention_backward"] > 0) == is_bf16
    [source] = [source for source in gpu.sources if "KERNEL merge_splits" in source]
    for architecture in ["sm_80", "sm_90"]:
        assert compile_cubin(source, architecture).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("is_bf16", [True, False], ids=["bf16", "f32"])
def test_decoding_takes_heads_that_are_too_wide_for_flash_attention(gpu, is_bf16):
    assert failures(is_bf16, (2, 1, 512), value_width=328) == {}
    assert gpu.counts["replays"] == 3 and not gpu.counts["_flash_attention_forward"]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        (None, "", ""),
        *(
            pytest.param(*fault, marks=pytest.mark.slow)
            for fault in [
                ("paged attention", "query.length - window - start", "-1"),
                ("paged attention", "return max(query.length - window, 0)", "return 0"),
                ("paged attention", "return cap > 0", "return false"),
                ("paged attention", "total = expf(sink - top)", "total = 0"),
                ("RoPE", "pair + angles : pair + HALF", "pair + HALF : pair + HALF"),
            ]
        ),
    ],
)
def test_the_self_check_tries_the_window_the_cap_sinks_and_a_partial_rotation(
    gpu, name, right, wrong
):
    gpu.edit = lambda source: source.replace(right, wrong)
    assert list(failures(heads=(2, 1, 32), window=4096, soft_cap=50)) == ([name] if name else [])


def test_nvrtc_says_why_it_fails():
    with pytest.raises(RuntimeError, match=r'(?s)sm_90.*"nothing" is undefined'):
        compile_cubin("__global__ void f() { nothing(); }", "sm_90")


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("RMS norm", "/ width + eps", "/ width"),
        ("RMS norm", "if (d_sum) d =", "if (false) d ="),
        ("RoPE", "+ a * sine", "- a * sine"),
        ("RoPE", "head_mean(along_x)", "along_x"),
        ("graph replay", "query.table && threadIdx.x == 0", "false"),
        ("SwiGLU", "(1 - open)", "open"),
        ("log-probs", "log_prob + row.entropy", "log_prob"),
        ("sampling", "highest_floor(row, draw.top_k,", "highest_floor(row, draw.top_k + 1,"),
        ("delta rule", "older = is_new ? 0 :", "older = false ? 0 :"),
        ("AdamW", "gradients[i] = 0;", ""),
        ("sorting by expert", "other < thread ?", "other > thread ?"),
        ("experts", "first += rows * gridDim.z", "first += 2 * rows * gridDim.z"),
        ("paged attention", "total *= fade;", ""),
        ("paged attention", "min(8 * quarter + i, last)", "(8 * quarter + i)"),
    ],
)
def test_the_self_check_finds_a_wrong_kernel(gpu, name, right, wrong):
    gpu.edit = lambda source: source.replace(right, wrong)
    assert list(failures()) == [name]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("* scale;\n    __syncwarp();", "* scale;"),
        ("scored <= last ? unmasked", "scored <= last ? own_score(scores[h])"),
    ],
    ids=["missing barrier", "shuffle that only some lanes reach"],
)
def test_the_emulator_finds_a_race(gpu, right, wrong):
    gpu.edit = lambda source: source.replace(right, wrong)
    assert list(failures(is_bf16=False)) == ["paged attention"]


def test_the_self_check_finds_a_mask_that_aligns_top_left(gpu, monkeypatch):
    monkeypatch.setattr(operators, "causal_lower_right", causal_upper_left)
    assert list(failures()) == ["flash attention"]


def test_a_kernel_that_fails_is_replaced_by_its_twin_and_remembered(gpu, train, model, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    gpu.edit = lambda source: source.replace("1.0f + expf(-x)", "1.0f + expf(x)").replace(
        "KERNEL merge_splits", "nonsense\nKERNEL merge_splits"
    )
    run = train()
    assert "kernel for SwiGLU failed its self-check" in run.err and "off by" in run.err
    assert "kernel for paged attention failed" in run.err and "does not compile" in run.err
    assert run.err.count("failed its self-check") == 2
    oracle.assert_log_probs(oracle.load(model), run.samples())

    assert any("KERNEL swiglu" in source for source in gpu.sources)
    gpu.sources.clear()
    assert train(name="again").err.count("failed its self-check") == 2
    assert not any("KERNEL swiglu" in source for source in gpu.sources)


def test_a_damaged_or_unwritable_cache_only_costs_a_check(gpu, train, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    train()
    [file] = gpu.cache.iterdir()
    good = file.read_text()
    file.write_text(good[:20])
    assert "warning" not in train(name="damaged").err and file.read_text() == good
    gpu.cache = file / "below a file"
    assert "warning" not in train(name="unwritable").err
