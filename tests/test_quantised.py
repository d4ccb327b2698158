"""Quantised weights are converted as transformers converts them, bit for bit, or refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from support import families, oracle
from support.runs import LORA, read_tensors


def rewrite(folder: Path, tensors: dict[str, torch.Tensor], **quantisation) -> Path:
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


def to_fp8(folder: Path, block: list[int]) -> Path:
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        grid = [-(-size // each) for size, each in zip(tensors[name].shape, block, strict=True)]
        tensors[name] = (tensors[name] * 300).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (0.5 + torch.rand(grid)) / 300
    return rewrite(folder, tensors, quant_method="fp8", weight_block_size=block)


def to_mxfp4(folder: Path) -> Path:
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    return rewrite(folder, tensors, quant_method="mxfp4")


@pytest.mark.parametrize(
    ("name", "quantise", "reader"),
    [
        ("qwen3_moe", lambda folder: to_fp8(folder, [2, 4]), FineGrainedFP8Config),
        ("gpt_oss", to_mxfp4, Mxfp4Config),
    ],
    ids=["fp8", "mxfp4"],
)
def test_weights_are_converted_as_in_transformers(cli, train, tmp_path, name, quantise, reader):
    model = quantise(families.write_model(tmp_path / "model", name))
    expected = oracle.load(model, quantization_config=reader(dequantize=True))
    cli("export", model, "--output", "plain", "--dtype", "float32")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    exported = oracle.load(tmp_path / "plain").state_dict()
    torch.testing.assert_close(exported, expected.state_dict(), rtol=0, atol=0)

    run = train(*LORA, f"model.path={model}")
    assert "are converted on loading" in run.err
    oracle.assert_log_probs(expected, run.samples())
    # The converted weights are the same base.
    cli("export", run.folder, "--base-model", "plain", "--output", "merged")


def test_short_blocks_and_an_unused_layer_of_fp8_are_converted(cli, tmp_path):
    """DeepSeek-V3 has 576 rows in blocks of 128, and a 62nd layer that predicts further tokens."""
    model = families.write_model(tmp_path / "model", "deepseek_v3")
    names = ["model.layers.0.mlp.up_proj.weight", "model.layers.61.eh_proj.weight"]
    rewrite(model, read_tensors(model) | {names[1]: 0.1 * torch.randn(96, 64)})
    cli("export", to_fp8(model, [40, 24]), "--output", "plain", "--dtype", "float32")
    stored, exported = read_tensors(model), read_tensors(tmp_path / "plain")
    assert exported.keys() == {name for name in stored if not name.endswith("_scale_inv")}
    for name in names:
        scales = torch.kron(stored[f"{name}_scale_inv"], torch.ones(40, 24))[:96, :64]
        assert exported[name].equal(stored[name].float() * scales)


def test_other_formats_and_malformed_files_are_refused(cli, tmp_path):
    model = to_fp8(families.write_model(tmp_path / "model", "mistral"), [8, 16])
    tensors, name = read_tensors(model), "model.layers.0.mlp.up_proj.weight"
    unscaled = {key: tensor for key, tensor in tensors.items() if key != f"{name}_scale_inv"}
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    for stored, settings, cause in [
        *((tensors, {"quant_method": it}, f"`{it}`") for it in ["gptq", "awq", "bitsandbytes"]),
        (tensors, fp8 | {"weight_block_size": [16, 16]}, "which is not the FP8"),
        (tensors, fp8 | {"weight_block_size": [0, 16]}, "`weight_block_size`"),
        (tensors | {name: tensors[name].view(torch.int8)}, fp8, f"`{name}` is I8"),
        (unscaled, fp8, f"`{name}` is stored as F8_E4M3"),
        (tensors, {}, "is stored as F8_E4M3"),
    ]:
        rewrite(model, stored, **settings)
        assert cause in cli("export", model, "--output", "plain", status=1).err
