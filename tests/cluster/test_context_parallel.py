"""transformers' own modules, with a pack's rows divided among workers, learn as on one worker."""

import pytest
from safetensors.torch import load_file

from support import families
from support.data import question, write_rows
from support.runs import Run


def test_a_supervised_step_that_recomputes(cluster, cli, tmp_path):
    # It has sinks, windows and experts, and 3 workers repeat one of its 2 KV heads.
    model = families.write_model(tmp_path / "model", "gpt_oss")
    answers = [{"role": "assistant", "content": "It is" + " 7" * index} for index in range(5)]
    rows = [{"messages": [{"role": "user", "content": question(i)}, answers[i]]} for i in range(5)]
    file = write_rows(tmp_path / "sft.parquet", rows)

    def step(workers: int) -> tuple[Run, dict]:
        folder = tmp_path / str(workers)
        output = cli(
            "sft",
            f"model.path={model}",
            "model.enable_gradient_checkpointing=true",
            f"data.train_files={file}",
            "data.train_batch_size=5",
            "optim.clip_grad=1e9",
            "trainer.device=cpu",
            "trainer.total_training_steps=1",
            f"trainer.default_local_dir={folder}",
            f"trainer.n_workers_per_node={workers}",
            f"engine.ulysses_sequence_parallel_size={workers}",
        )
        run = Run(output.out, output.err, folder)
        return run, load_file(run.checkpoint() / "actor" / "optimizer.safetensors")

    (run, moments), (alone, expected) = step(3), step(1)
    assert "1 data-parallel x 3 context-parallel" in run.err
    assert run.metrics[1]["train/loss"] == pytest.approx(alone.metrics[1]["train/loss"], rel=1e-6)
    for tensor in filter(lambda tensor: tensor.endswith(".exp_avg"), expected):
        error = (moments[tensor] - expected[tensor]).norm()
        assert error <= 1e-5 * expected[tensor].norm(), tensor
