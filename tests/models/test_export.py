import pytest
import torch
from transformers import AutoModelForCausalLM

from reasoning_grpo.models import writing
from reasoning_grpo.models.weights import checkpoint_tensors
from tests import comparing, miniature
from tests.miniature import read_rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3_fp8"])
def test_the_exported_model_is_the_trained_one(quick_cli, benchmark_file, models, tmp_path, monkeypatch, kind):
    run, exported = tmp_path / "run", tmp_path / "model"
    small = [benchmark_file, *miniature.shrunk(benchmark_file, models(kind))]
    quick_cli("run", *small, "system.checkpoint_every=9", f"output_dir={run}")
    monkeypatch.setattr(writing, "FILE_BYTES", 100_000)
    assert quick_cli("export", run, exported)[0] == 0
    assert len(list(exported.glob("*.safetensors"))) > 2

    model, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(checkpoint_tensors(model), comparing.last_weights(run), atol=0, rtol=0)
    small = [benchmark_file, *miniature.shrunk(benchmark_file, exported)]
    quick_cli("evaluate", *small, f"output_dir={tmp_path / 'again'}")
    again, then = read_rows(tmp_path / "again/evals/step_000000.jsonl"), read_rows(run / "evals/step_000003.jsonl")
    assert [row["completion"] for row in again] == [row["completion"] for row in then]


def test_export_refuses_what_it_cannot_do(cli, finished_run, tmp_path):
    assert "holds no checkpoint" in cli("export", tmp_path, tmp_path / "model")[2]
    (tmp_path / "notes.txt").write_text("mine")
    status, _, err = cli("export", finished_run[0], tmp_path)
    assert (status, "never overwritten" in err) == (2, True)
