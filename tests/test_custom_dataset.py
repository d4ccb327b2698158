"""`data.custom_cls`, with classes as verl's users write them."""

import sys

import pytest

from support import tiny
from support.data import question
from support.runs import Run, assert_same_weights

BASE = "from verl.utils.dataset.rl_dataset import RLHFDataset\n"


@pytest.fixture
def using(tmp_path):
    def settings(source: str, name: str = "Mine") -> list[str]:
        (tmp_path / "mine.py").write_text(BASE + source)
        return [f"data.custom_cls.path={tmp_path / 'mine.py'}", f"data.custom_cls.name={name}"]

    return settings


@pytest.mark.parametrize("has_datasets", [True, False])
def test_the_base_class_changes_nothing(train, using, monkeypatch, has_datasets):
    if has_datasets:
        pytest.importorskip("datasets")
    else:
        monkeypatch.setitem(sys.modules, "datasets", None)
    subset = "data.train_max_samples=9"
    custom = train(*using("class Mine(RLHFDataset): ..."), subset, name="custom")
    assert_same_weights(custom, train(subset))


def test_a_subclass_that_changes_each_row(train, using, model):
    source = """
class Mine(RLHFDataset):
    def __getitem__(self, item):
        row = super().__getitem__(item)
        row["raw_prompt"][0]["content"] += f" ({len(self.tokenizer)} {self.config.seed})"
        return row
"""
    for sample in train(*using(source)).samples():
        assert (
            f"{question(int(sample['gts']))} ({len(tiny.load_tokenizer(model))} 7)"
            in (sample["input"])
        )


def test_a_subclass_that_reads_the_files_its_own_way(train, using):
    pytest.importorskip("datasets")
    source = """
class Mine(RLHFDataset):
    def _read_files_and_tokenize(self):
        super()._read_files_and_tokenize()
        self.dataframe = self.dataframe.filter(self.is_wanted, num_proc=2)

    def is_wanted(self, row):
        return row["extra_info"]["index"] % 10 == 5 and len(self.tokenizer("a").input_ids) > 0
"""
    assert {sample["gts"][-1] for sample in train(*using(source)).samples()} == {"5"}


def test_the_methods_that_verls_base_class_calls_are_called(train, using):
    source = """
class Mine(RLHFDataset):
    def _download(self):
        self.ending = "5"

    def maybe_filter_out_long_prompts(self, dataframe):
        return [row for row in dataframe if str(row["extra_info"]["index"])[-1] == self.ending]
"""
    assert {sample["gts"][-1] for sample in train(*using(source)).samples()} == {"5"}


def test_a_class_of_its_own_needs_neither_files_nor_transformers(train, using, monkeypatch):
    source = """
import torch

class Mine(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, config):
        self.word = data_files[0]

    def __len__(self):
        return 4

    def __getitem__(self, item):
        return {
            "raw_prompt": [{"role": "user", "content": f"Say {self.word}."}],
            "data_source": "toy",
            "reward_model": {"ground_truth": torch.tensor(item)},
        }
"""
    monkeypatch.setitem(sys.modules, "transformers", None)
    samples = train(*using(source), "data.train_files=hello").samples()
    assert {sample["gts"] for sample in samples} == {0, 1, 2, 3}
    assert all("Say hello." in sample["input"] for sample in samples)


def test_sft_passes_the_files_by_their_other_name(cli, using, model, tmp_path):
    source = """
class Mine(list):
    def __init__(self, **arguments):
        (word,) = arguments["parquet_files"]
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": word}]
        self.extend([{"messages": turns}] * 6)
"""
    output = cli(
        "sft",
        *using(source),
        f"model.path={model}",
        "data.train_files=hello",
        "data.train_batch_size=2",
        "trainer.total_epochs=1",
        "trainer.device=cpu",
        "trainer.default_local_dir=run",
    )
    assert Run(output.out, output.err, tmp_path / "run").latest == 3


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import an_absent_package", "mine.py, line 2: cannot import"),
        ("class Other: ...", "in this file: Other"),
        ("class Mine:\n def __init__(self): 1 / 0", "mine.py, line 3: cannot make"),
        ("class Mine: ...", "__len__"),
        ("class Mine(RLHFDataset):\n def on_batch_end(self, batch): ...", "has `on_batch_end`"),
        (
            "class A(RLHFDataset):\n def load_state_dict(self, state): ...\nclass Mine(A): ...",
            "has `load_state_dict`",
        ),
        ("class Mine(RLHFDataset):\n def __getitem__(self, i): return [i]", "not a mapping"),
        (
            "class Mine(RLHFDataset):\n def __getitem__(self, i):"
            " return super().__getitem__(i // (i != 22))",
            "row 23: the dataset raised ZeroDivisionError",
        ),
    ],
)
def test_a_faulty_class_is_refused_at_start_up(train, using, source, expected):
    run = train(*using(source), status=1)
    assert expected in run.err
    assert "Traceback" not in run.err
    assert not run.folder.exists()
