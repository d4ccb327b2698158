"""Judges one family: what ferl says of its real config, and a real step on a small copy.

The step shares only the shrinking of the config with the start-up check. It has other sizes,
weights and texts, runs through `ferl.train`, and is redone by the tests' own oracle.
"""

import contextlib
import importlib
import io
import json
import tempfile
import traceback
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ferl
from ferl._transformers.building import offline, without_timm
from ferl._transformers.description import describe
from ferl._transformers.shrinking import Sizes, shrunken_model
from support import oracle, rewards, tiny
from support.data import make_rows
from support.runs import Run, read_tensors

from .configs import default_config
from .outcome import FAILED, MATCHING, NATIVE, REFUSED, TRANSFORMERS, WRONG, Outcome

__all__ = ["FAILED", "MATCHING", "MODEL_TYPES", "REFUSED", "WRONG", "Outcome", "try_family"]

MODEL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SIZES = Sizes(vocabulary=tiny.VOCABULARY + 16, hidden=96, inner=40, window=10, fewest_layers=3)


def prepare_to_fork() -> None:
    """Imports what every family needs, and starts no threads."""
    torch.set_num_threads(1)
    for module in ("ferl._transformers.check", "ferl._transformers.runtime", "ferl._session"):
        importlib.import_module(module)


def try_family(model_type: str) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="ferl-sweep-") as scratch, offline():
        try:
            fields = default_config(model_type)
            if cause := refusal(fields, Path(scratch, "real")):
                return Outcome(REFUSED, cause)
            return _judge(fields, Path(scratch))
        except AssertionError as error:
            return Outcome(WRONG, _brief(error))
        except Exception as error:
            return Outcome(FAILED, _brief(error))


def refusal(fields: dict, folder: Path) -> str | None:
    """Why ferl refuses a model with this config, before it misses the weights or the memory."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    try:
        ferl.log_probs(folder, [[1]], [[1]])
    except ferl.FerlError as error:
        subject, cause, _ = error.problems[0]
        if subject.endswith("config.json"):
            return cause.partition("is not supported: ")[2] or cause
    return None


def _judge(fields: dict, scratch: Path) -> Outcome:
    folder, kind = scratch / "model", _write_model(fields, scratch / "model")
    run = _train(folder, scratch / "run")
    samples = run.samples()
    actor = oracle.Learner(_load(folder, kind))
    oracle.assert_log_probs(actor.model, samples)
    oracle.update_actor(actor, oracle.with_grpo_advantages(samples))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(_load(run.model(), kind))
    assert read_tensors(run.model()).keys() == read_tensors(folder).keys(), "the names changed"
    if "through transformers" not in run.err + run.out:
        return Outcome(NATIVE)
    limit = json.loads(describe((folder / "config.json").read_text()))["spec"]["position_limit"]
    return Outcome(
        TRANSFORMERS, "up to {positions} tokens: {cause}".format(**limit) if limit else ""
    )


def _write_model(fields: dict, folder: Path) -> type:
    model = shrunken_model(fields, SIZES, seed=7)
    model.generation_config = type(model.generation_config)(eos_token_id=list(tiny.EOS_IDS))
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder, "qwen3")
    return type(model)


def _load(folder: Path, kind: type):
    config = AutoConfig.from_pretrained(folder)
    config.get_text_config().use_cache = False
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with without_timm():
        model = oracle.load(folder, kind, config=config, **eager)
    if config.model_type == "xlm":
        model.register_forward_pre_hook(_with_no_padding, with_kwargs=True)
    return model


def _with_no_padding(_model, args: tuple, kwargs: dict) -> tuple:
    """Without a mask, XLM takes a padding id that was sampled to shorten the text."""
    return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}


def _train(model: Path, folder: Path) -> Run:
    settings = {
        "model.path": str(model),
        "data.train_batch_size": 2,
        "data.max_prompt_length": 100,
        "data.max_response_length": 18,
        "rollout.n": 3,
        "algorithm.adv_estimator": "grpo",
        "actor.ppo_mini_batch_size": 2,
        "actor.optim.lr": 1e-3,
        "trainer.device": "cpu",
        "trainer.logger": ["console"],
        "trainer.val_before_train": False,
        "trainer.total_training_steps": 1,
        "trainer.default_local_dir": str(folder),
        "trainer.rollout_data_dir": str(folder / "rollouts"),
    }
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        ferl.train(settings, train_data=make_rows(2), reward=rewards.compute_score)
    return Run(out.getvalue(), err.getvalue(), folder)


def _brief(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1].name
    return " ".join(f"{type(error).__name__} in {place}: {error}".split())[:300]
