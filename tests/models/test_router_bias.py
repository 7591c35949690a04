"""DeepSeek's router bias stays in fp32. In bfloat16, close values would merge, and tokens would go to other experts."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.models.weight_files import open_weights
from reasoning_grpo.models.weights import checkpoint_tensors
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from tests import miniature

NAME = "model.layers.1.mlp.gate.e_score_correction_bias"
BIAS = torch.tensor([4.001, 4.014, 4.017, 4.046])  # bfloat16 has only two values for these


def save_model(kind, folder):
    file = miniature.save_model(kind, folder) / "model.safetensors"
    save_file(load_file(file) | {NAME: BIAS}, file, metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v3_fp8"])
def test_a_bfloat16_engine_holds_it_after_a_sync(kind, tmp_path):
    folder, system = save_model(kind, tmp_path), SystemConfig(engine="transformers")
    setup = EngineSetup(folder, torch.device("cpu"), torch.bfloat16, [miniature.EOS], 64, system, for_training=True)
    engine = TransformersEngine(setup)
    with open_weights(folder) as file_of:
        names = [name for name in file_of if not name.endswith("_scale_inv")]
        engine.load_weights(
            (name, BIAS if name == NAME else file_of[name].get_tensor(name).bfloat16()) for name in names
        )
    held = checkpoint_tensors(engine.model)
    torch.testing.assert_close(held.pop(NAME), BIAS, atol=0, rtol=0)
    assert {tensor.dtype for tensor in held.values()} == {torch.bfloat16}


@pytest.mark.slow
def test_a_bfloat16_run_and_its_export_keep_it(quick_cli, benchmark_file, tmp_path):
    run, exported = tmp_path / "run", tmp_path / "exported"
    small = [benchmark_file, *miniature.shrunk(benchmark_file, save_model("deepseek_v3_fp8", tmp_path / "model"))]
    keys = ["system.precision=bfloat16", "system.checkpoint_last=true"]
    errors = quick_cli("run", *small, *keys, f"output_dir={run}")[2]
    assert quick_cli("export", run, exported, "--dtype", "bfloat16")[0] == 0, errors
    with open_weights(exported) as file_of:
        stored = {name: file.get_tensor(name) for name, file in file_of.items()}
    torch.testing.assert_close(stored.pop(NAME), BIAS, atol=0, rtol=0)
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
