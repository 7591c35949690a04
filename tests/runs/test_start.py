"""What a run does and says before its clock starts."""

import pytest

from reasoning_grpo.launch import starting
from tests.replay import forgeries


def test_the_model_is_hashed_before_the_caches_are_cleared(quick_cli, benchmark_file, tmp_path, monkeypatch):
    calls = []
    for name in ("model_sha256", "clear_caches"):
        real = getattr(starting, name)
        monkeypatch.setattr(starting, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    out = quick_cli("run", benchmark_file, "max_steps=1", f"output_dir={tmp_path}")[1]
    assert calls == ["model_sha256", "clear_caches"]
    assert "sampling rule" not in out


@pytest.mark.slow
def test_an_engine_that_leaves_the_sampling_rule_is_named_with_the_cause(
    quick_cli, benchmark_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    engine = [forgeries.plugged_in(forgeries.Reseeded), "system.engine_options.use_fp64_gumbel=true"]
    out = quick_cli("run", benchmark_file, "max_steps=1", *engine, f"output_dir={tmp_path}")[1]
    note = out.partition("step   1/1")[0]
    assert "does not follow the sampling rule" in note
    assert "use_fp64_gumbel and VLLM_USE_V2_MODEL_RUNNER=0" in note
