import pytest
import torch

from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.models.weights import require_complete
from reasoning_grpo.rollout import engine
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
    monkeypatch.setattr(engine, "vllm_installed", lambda: False)
    with pytest.raises(BadInput, match="no vLLM"):
        contract.Rig(models(), job, "vllm")
