"""Transformers rescales some kinds of RoPE by the longest sequence in a batch."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import require_trainable
from reasoning_grpo.records import Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.transformers.engine import TransformersEngine
from tests.miniature import DENSE

LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}


def test_with_longrope_a_completion_does_not_depend_on_its_batch_or_the_model_is_refused(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **LONG_ROPE}
    sizes = {"vocab_size": 32, "max_position_embeddings": 1024, "original_max_position_embeddings": 16, **DENSE}
    config = AutoConfig.for_model(
        "phi3", rope_parameters=rope, initializer_range=0.15, pad_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    def start(length):
        return TransformersEngine(EngineSetup(tmp_path, torch.device("cpu"), torch.float32, [], length, SystemConfig()))

    with pytest.raises(BadInput, match="past 16 tokens"):
        start(17)
    engine, request = start(16), Request([1, 5, 6, 7], 0, 0.0, 8)
    beside = engine.generate([request, Request([8] * 8, 0, 0.0, 8)])[0]
    assert beside.token_ids == engine.generate([request])[0].token_ids


@pytest.mark.parametrize(
    ("rope", "limit"), [({"type": "su", **LONG_ROPE}, 16), ({"rope_type": "dynamic", "factor": 4.0}, 64)]
)
def test_the_trainer_refuses_the_same_lengths(tmp_path, rope, limit):
    settings = {"model_type": "llama", "max_position_embeddings": 64, "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    require_trainable(tmp_path, limit)
    with pytest.raises(BadInput, match=f"past {limit} tokens"):
        require_trainable(tmp_path, limit + 1)
