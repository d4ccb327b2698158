"""Loading a model or a checkpoint never runs code that came with it."""

import json
import pickle
import shutil

import pytest

from support.runs import LORA, steps


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def mark(tmp_path):
    """The file that any of the planted code would make."""
    path = tmp_path / "code_has_run"
    yield path
    assert not path.exists()


def update(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def plant(folder, mark):
    """Pickles and modules, under the names that transformers, PEFT and verl would load."""
    for name in ["pytorch_model.bin", "adapter_model.bin", "optimizer.pt", "training_args.bin"]:
        (folder / name).write_bytes(pickle.dumps(Touch(mark)))
    for name in ["__init__.py", "remote.py", "sitecustomize.py"]:
        (folder / name).write_text(f"open({str(mark)!r}, 'w')\n")


@pytest.fixture
def planted(model, mark, tmp_path):
    folder = shutil.copytree(model, tmp_path / "planted")
    plant(folder, mark)
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    update(folder / "config.json", auto_map=classes)
    update(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["remote.Tokens"] * 2})
    return folder


@pytest.mark.parametrize("backbone", ["native", "transformers"])
def test_a_models_modules_are_not_imported_even_if_trusted(train, cli, planted, backbone):
    trusted = ["model.trust_remote_code=true", f"model.backbone={backbone}"]
    run = train(f"model.path={planted}", *trusted)
    cli("export", planted, "--output", "exported", "--backbone", backbone)
    assert not [*run.checkpoint().rglob("*.py"), *run.folder.rglob("*.bin")]


def test_the_tokenizer_that_a_plug_in_gets_imports_none_either(train, planted, tmp_path):
    file = tmp_path / "dataset.py"
    file.write_text(
        "class Rows(list):\n"
        "    def __init__(self, tokenizer, **_):\n"
        "        prompt = [{'role': 'user', 'content': tokenizer.decode([40, 41])}]\n"
        "        self += [{'prompt': prompt, 'reward_model': {'ground_truth': '1'}}] * 4\n"
    )
    custom = [f"data.custom_cls.path={file}", "data.custom_cls.name=Rows"]
    train(f"model.path={planted}", "data.trust_remote_code=true", *custom)


def test_pickled_weights_are_refused(train, planted):
    (planted / "model.safetensors").unlink()
    assert "safetensors only" in train(f"model.path={planted}", status=1).err

    index = {"weight_map": {"model.norm.weight": "pytorch_model.bin"}}
    (planted / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "not a safetensors file" in train(f"model.path={planted}", status=1).err


def test_a_checkpoints_pickles_and_settings_are_not_run(train, mark):
    run = train(*LORA)
    for folder in [run.checkpoint(), run.adapter().parent, run.adapter()]:
        plant(folder, mark)
    manifest = run.checkpoint() / "checkpoint.json"
    settings = json.loads(manifest.read_text())["settings"]
    settings["reward"]["custom_reward_function"]["path"] = str(run.checkpoint() / "remote.py")
    update(manifest, settings=settings)
    assert "after step 1" in train(*LORA, steps(2)).err

    (run.adapter(1) / "adapter_model.safetensors").unlink()
    refused = train(f"model.lora_adapter_path={run.adapter(1)}", name="new", status=1)
    assert "adapter_model.safetensors" in refused.err


@pytest.mark.parametrize(
    "template",
    ["{{ cycler.__init__.__globals__.__builtins__.open('MARK', 'w') }}", "{% include 'REMOTE' %}"],
)
def test_a_chat_template_reaches_neither_python_nor_files(train, planted, mark, template):
    template = template.replace("MARK", str(mark)).replace("REMOTE", str(planted / "remote.py"))
    (planted / "chat_template.jinja").write_text(template)
    assert "template" in train(f"model.path={planted}", status=1).err
