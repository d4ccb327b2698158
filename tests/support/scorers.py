"""Critics and reward models of any family."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoModel

from support import tiny
from support.runs import read_tensors


def write_scorer(model: Path, folder: Path) -> Path:
    shutil.copytree(model, folder)
    config, tensors = json.loads((model / "config.json").read_text()), read_tensors(model)
    tensors = {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}
    random = torch.Generator().manual_seed(0)
    tensors["score.weight"] = 0.1 * torch.randn(1, tiny.SHAPE["hidden_size"], generator=random)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    family = re.sub(r"For\w+|LMHeadModel", "", config["architectures"][0])
    config |= {"architectures": [f"{family}ForSequenceClassification"], "id2label": {"0": "score"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Scorer(torch.nn.Module):
    """A number for each token, since transformers has such a class for only some families."""

    def __init__(self, folder: Path):
        super().__init__()
        self.backbone, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        # As in `seeing.load`.
        self.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].abs())
        stored, self.score = read_tensors(folder), torch.nn.Linear(tiny.SHAPE["hidden_size"], 1)
        bias = stored.get("score.bias", torch.zeros(1))
        self.score.load_state_dict({"weight": stored["score.weight"], "bias": bias})

    def forward(self, **inputs):
        hidden = self.backbone(**inputs).last_hidden_state
        return SimpleNamespace(logits=self.score(hidden))
