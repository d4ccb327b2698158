"""The check of a shrunken copy catches what would be silently wrong, with no weights read."""

import json
import re

import pytest
from transformers import AutoConfig, activations

from ferl import FerlError
from ferl._transformers import check, tracing, verdicts
from ferl._transformers.network import Network
from support import tiny

SINKS_AND_WINDOW = {"model_type": "gpt_oss", "num_hidden_layers": 2, "vocab_size": 400}
CAPPED = {"model_type": "gemma2", "num_hidden_layers": 2, "vocab_size": 400}


@pytest.fixture
def plan(cli, settings, tmp_path, monkeypatch):
    """A dry run on a config with no weights, with a cache of its own. Returns what it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    check.describe.cache_clear()

    def run(fields: dict, status: int) -> str:
        folder = tmp_path / "model"
        small = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 8}
        AutoConfig.for_model(**small | fields).save_pretrained(folder)
        tiny.write_tokenizer(folder, "qwen3")
        arguments = [f"model.path={folder}", "model.backbone=transformers", "--dry-run"]
        return " ".join(cli("train", *settings(), *arguments, status=status).err.split())

    yield run
    check.describe.cache_clear()


def test_a_family_that_mixes_tokens_outside_attention_is_refused_with_the_module(plan):
    # Its lightning attention is all products, so nothing in its description gives it away.
    error = plan({"model_type": "minimax", "num_hidden_layers": 2, "vocab_size": 400}, status=1)
    assert "`minimax`" in error and "mixes tokens outside attention" in error
    assert "model.layers.1.self_attn" in error


def without_sinks(call):
    return call._replace(options=call.options | {"s_aux": None})


def with_constant_keys(call):
    return call._replace(key=call.key.detach())


def without_cap(call):
    return call._replace(options=call.options | {"softcap": None})


def without_window(call):
    causal = tracing.traced_mask(lambda b, h, q, k: k <= q, batch_size=1, q_length=2, kv_length=2)
    return call._replace(masks=[causal], options=call.options | {"sliding_window": None})


@pytest.mark.parametrize(
    ("fields", "kind", "sabotage", "what"),
    [
        (SINKS_AND_WINDOW, Network, without_sinks, "the learner's log-probs differ"),
        (CAPPED, Network, with_constant_keys, "the gradient of `model."),
        pytest.param(CAPPED, tracing.Trace, without_cap, "log-probs", marks=pytest.mark.slow),
        pytest.param(CAPPED, tracing.Trace, without_window, "log-probs", marks=pytest.mark.slow),
    ],
)
def test_a_sabotaged_attention_is_caught(plan, monkeypatch, fields, kind, sabotage, what):
    attention = kind.attention
    monkeypatch.setattr(kind, "attention", lambda self, call: attention(self, sabotage(call)))
    error = plan(fields, status=1)
    assert f"`{fields['model_type']}`" in error and what in error


def test_a_fault_of_the_paged_pass_alone_is_caught(plan, monkeypatch):
    hidden_states = Network.hidden_states

    def late_in_decoding(self, tokens, positions, *others):
        return hidden_states(self, tokens, positions + (positions.min() > 0), *others)

    monkeypatch.setattr(Network, "hidden_states", late_in_decoding)
    assert "the sampler's log-probs differ" in plan(CAPPED, status=1)


def test_a_verdict_is_kept_for_its_config(plan, monkeypatch):
    plan(CAPPED, status=0)
    monkeypatch.setattr(check, "_verdict", lambda fields: "it was checked anew")
    plan(CAPPED, status=0)
    assert "it was checked anew" in plan(CAPPED | {"rms_norm_eps": 0.1}, status=1)


def test_a_damaged_or_unwritable_cache_only_costs_a_check(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert verdicts.remembered("a", lambda: "differs") == "differs"
    assert verdicts.remembered("a", pytest.fail) == "differs"
    (file,) = tmp_path.glob("ferl/families/*")
    others = [{"key": "other", "refusal": None}, {"key": file.stem, "refusal": 0}, None]
    for damage in [b"", b"\xff{", *(json.dumps(other).encode() for other in others)]:
        file.write_bytes(damage)
        assert verdicts.remembered("a", lambda: "anew") == "anew"
    monkeypatch.setattr(verdicts.transformers, "__version__", "99")
    assert verdicts.remembered("a", lambda: None) is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert verdicts.remembered("a", lambda: "unwritten") == "unwritten"


def test_a_config_chooses_no_code_and_hides_no_field():
    def described(**fields) -> dict:
        return json.loads(check.describe(json.dumps(CAPPED | fields)))

    code = {"auto_map": {"AutoConfig": "own.Config"}, "attn_implementation": "someone/kernel"}
    assert described(**code) == described()
    assert described(transformers_version="99.0")["spec"] == described(new_flag=True)["spec"]
    with pytest.raises(FerlError, match="new_flag"):
        described(transformers_version="99.0", new_flag=True)
    with pytest.raises(FerlError, match="transformers_weights"):
        described(transformers_weights="other.safetensors")


def test_a_field_that_only_the_models_own_code_reads_is_refused():
    stock = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "ep_size": 1}
    stock |= {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "scoring_func": "sigmoid"}
    check.describe(json.dumps(stock))
    with pytest.raises(FerlError, match="scoring_func"):
        check.describe(json.dumps(stock | {"scoring_func": "softmax"}))
    check.describe(json.dumps(stock | {"scoring_func": "softmax", "auto_map": None}))


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "num_hidden_layers": 1}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0}


@pytest.mark.parametrize(
    ("released", "changed"),
    [
        ({"model_type": "phi3", "full_attn_mod": 1, "mlp_bias": False}, {"mlp_bias": True}),
        (
            {"model_type": "kimi_k2", "rope_scaling": YARN, "topk_method": "noaux_tc"},
            {"topk_method": "greedy"},
        ),
        (
            {"model_type": "minimax_m2", "attn_type_list": [1], "use_mtp": True},
            {"attn_type_list": [0]},
        ),
    ],
)
def test_a_released_configs_own_fields_pass_only_at_the_values_that_transformers_assumes(
    released, changed
):
    check.describe(json.dumps(OWN_CODE | released))
    with pytest.raises(FerlError, match=next(iter(changed))):
        check.describe(json.dumps(OWN_CODE | released | changed))


def test_a_hybrid_family_passes_with_attention_in_every_layer(plan):
    fields = {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "num_local_experts": 0}
    plan(fields | {"layer_types": ["attention"] * 2, "vocab_size": 400}, status=0)


@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_head_with_a_learned_scale_for_each_token_passes(plan, is_tied):
    layers = {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1}
    plan({"model_type": "dory", "vocab_size": 400, "tie_word_embeddings": is_tied} | layers, 0)


@pytest.mark.slow
def test_a_tower_from_timm_is_carried_without_timm():
    text = {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    config = json.dumps({"model_type": "gemma3n", "text_config": text})
    carried = json.loads(check.describe(config))["spec"]["carried"]
    assert re.search("|".join(carried), "model.vision_tower.timm_model.conv_stem.conv.weight")
    assert not re.search("|".join(carried), "model.language_model.norm.weight")


def test_a_trace_leaves_nothing_in_an_activation_that_all_models_share():
    check.describe(json.dumps({"model_type": "xlm", "n_layers": 1, "causal": True}))
    assert "_network" not in vars(activations.gelu)


def test_an_xlm_that_is_not_causal_is_refused():
    with pytest.raises(FerlError, match="lets a token see later ones"):
        check.describe(json.dumps({"model_type": "xlm", "n_layers": 1}))
