import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.models.weights import require_complete
from reasoning_grpo.rollout import engine, transformers_engine
from reasoning_grpo.rollout.row_cache import seat_branches
from tests import miniature
from tests.processes import on_ranks
from tests.rollout import contract


@pytest.mark.vllm
@pytest.mark.parametrize(("kind", "ranks"), [("llama", 2), ("qwen3_moe", 1), ("deepseek_v3", 1)])
def test_vllm_keeps_the_contract(models, kind, ranks):
    on_ranks(ranks, "tests.rollout.contract", models(kind))


@pytest.mark.parametrize("clause", contract.CONTRACT)
@pytest.mark.parametrize("kind", miniature.TRAINABLE)
def test_transformers_keeps_the_contract(models, job, kind, clause):
    clause(contract.Rig(models(kind), job, "transformers"))


def test_it_runs_a_model_that_cannot_be_trained(models, job):
    contract.logprobs_are_of_the_tempered_whole_vocabulary(contract.Rig(models("gpt2"), job, "transformers"))


def test_small_batches_give_the_same_answers(models, job):
    whole, parts = (contract.Rig(models(), job, "transformers", f"system.engine_sequences={n}") for n in (64, 3))
    assert [one.token_ids for one in whole.sample([1, 5], 10)] == [one.token_ids for one in parts.sample([1, 5], 10)]


def test_prompts_in_several_passes_give_the_same_log_probs(models, job, monkeypatch):
    for limit in ("CPU_PREFILL_TOKENS", "DEVICE_PREFILL_TOKENS"):
        monkeypatch.setattr(transformers_engine, limit, 8)
    contract.logprobs_are_of_the_tempered_whole_vocabulary(contract.Rig(models(), job, "transformers"))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), unique=True))
def test_only_branches_that_must_move_leave_their_row(branches):
    seated = seat_branches(branches)
    assert sorted(seated) == sorted(branches)
    assert all(seated[parent][0] == parent for parent, _ in branches if parent < len(branches))


def test_layers_without_a_key_value_cache_are_refused(models, job, tmp_path):
    shutil.copytree(models(), tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"layer_types": ["linear_attention"] * 2}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(BadInput, match="cannot run linear_attention"):
        contract.Rig(tmp_path, job, "transformers")


def test_a_prompt_runs_once_and_finished_answers_leave_the_batch(models, job):
    rig, shapes = contract.Rig(models(), job, "transformers"), []
    rig.engine.model.model.embed_tokens.register_forward_hook(lambda _, ids, out: shapes.append(tuple(ids[0].shape)))
    answers = [tuple(one.token_ids) for one in rig.sample([1, 5, 6], 40, length=20, temperature=2.0)]
    unfinished = [len({ids[:length] for ids in answers if len(ids) > length}) for length in range(1, 20)]
    assert shapes == [(1, 3), *((rows, 1) for rows in unfinished)]
    assert unfinished[-1] < max(unfinished)


def test_a_weight_sent_twice_is_refused():
    with pytest.raises(RunFailed, match="does not expect or already has"):
        list(require_complete([("a", torch.ones(1))] * 2, ["a"]))


def test_vllm_is_never_silently_replaced(models, job, monkeypatch):
    monkeypatch.setattr(engine.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match="no vLLM"):
        contract.Rig(models(), job, "vllm")
