import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.layout import EngineLayout
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.launch import stages
from reasoning_grpo.models.weights import require_complete
from reasoning_grpo.records import Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.rollout.sampling_rule import follows_sampling_rule
from reasoning_grpo.rollout.transformers import engine as decoding
from reasoning_grpo.rollout.transformers.paged_cache import BLANK, compacted
from tests import miniature
from tests.processes import DEADLINE, ROOT, on_ranks, python
from tests.refusals import refused
from tests.rollout import contract


@pytest.mark.vllm
@pytest.mark.parametrize(("kinds", "ranks"), [(["llama"], 2), (["mixtral", "mistral", "qwen3_moe", "deepseek_v3"], 1)])
@pytest.mark.usefixtures("warm_start")
def test_vllm_keeps_the_contract(kinds, ranks):
    """One with experts comes first, since vLLM makes its process groups once."""
    architectures = [f"--architecture={kind}" for kind in kinds]
    on_ranks(ranks, "tests.rollout.contract", "vllm", *architectures, "system.engine_options.max_num_seqs=200")


@pytest.mark.vllm
@pytest.mark.usefixtures("warm_start")
def test_a_reload_that_vllm_gets_wrong_in_bfloat16_stops_the_run(models, tmp_path):
    on_ranks(1, "tests.rollout.faulty_reloads", models("qwen2"), tmp_path)


@pytest.mark.vllm
@pytest.mark.parametrize("options", [{}, {"attention_config": {"use_non_causal": False}}])
def test_latent_attention_runs_in_fp32_on_a_cpu_with_amx(models, monkeypatch, options):
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from reasoning_grpo.rollout.vllm.engine import engine_arguments

    def has_fp32(backend):
        chosen = CpuPlatform.get_attn_backend_cls(backend, SimpleNamespace(use_sparse=False, use_mla=True))
        return torch.float32 in resolve_obj_by_qualname(chosen).supported_dtypes

    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    system = SystemConfig(engine_options=options)
    setup = EngineSetup(models("deepseek_v3"), torch.device("cpu"), torch.float32, [0], 64, system)
    assert has_fp32(AttentionBackendEnum[engine_arguments(setup)["attention_backend"]])
    assert not has_fp32(None)  # vLLM's own choice


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_contract_runs_as_a_program():
    program = [python(), "-m", "tests.rollout.contract", "tests.rollout.faulty_engines:Cold"]
    process = subprocess.run(program, cwd=ROOT, capture_output=True, text=True, timeout=DEADLINE)
    assert (process.returncode, len(process.stdout.splitlines())) == (1, len(contract.CONTRACT)), process.stderr
    assert "FAILED logprobs are of" in process.stdout


@pytest.mark.slow
def test_bfloat16_keeps_the_contract(models, job):
    rig = contract.Rig(models(), replace(job, dtype=torch.bfloat16), "transformers")
    for clause in contract.CONTRACT:
        clause(rig)


@pytest.mark.slow
def test_the_first_releases_engine_keeps_the_contract(models, job):
    """It takes one request at a time, and never changes. So the clauses that need thousands of draws are left out."""
    rig = contract.Rig(models(), job, "tests.stored.release_1.engine_v1:PlainEngine")
    for clause in contract.CONTRACT:
        if clause.__name__ not in ("sampling", "stop_tokens"):
            clause(rig)


@pytest.mark.slow
@pytest.mark.parametrize("clause", [*contract.CONTRACT, contract.an_incomplete_sync_is_refused])
@pytest.mark.parametrize("kind", miniature.TRAINABLE)
def test_transformers_keeps_the_contract(models, job, kind, clause):
    clause(contract.Rig(models(kind), job, "transformers"))


def test_it_runs_a_model_that_cannot_be_trained(models, job):
    contract.logprobs_are_of_the_tempered_whole_vocabulary(contract.Rig(models("gpt2"), job, "transformers"))


def test_it_honours_a_sliding_window(models, job, tmp_path):
    shutil.copytree(models("mistral"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"sliding_window": 5}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    rig = contract.Rig(tmp_path, job, "transformers")
    contract.logprobs_are_of_the_tempered_whole_vocabulary(rig)
    rig.folder = models("mistral")  # the control, whose window hides nothing
    with pytest.raises(AssertionError):
        contract.logprobs_are_of_the_tempered_whole_vocabulary(rig)


def test_small_batches_give_the_same_answers(models, job):
    whole, parts = (contract.Rig(models(), job, "transformers", f"system.engine_sequences={n}") for n in (64, 3))
    assert [one.token_ids for one in whole.sample([1, 5], 10)] == [one.token_ids for one in parts.sample([1, 5], 10)]


def test_prompts_in_several_passes_give_the_same_log_probs(models, job, monkeypatch):
    for limit in ("CPU_PREFILL_TOKENS", "DEVICE_PREFILL_TOKENS"):
        monkeypatch.setattr(decoding, limit, 8)
    contract.logprobs_are_of_the_tempered_whole_vocabulary(contract.Rig(models(), job, "transformers"))


def test_greedy_and_sampled_requests_share_a_batch(models, job):
    generate = contract.Rig(models(), job, "transformers").engine.generate
    requests = [Request([1, 5], seed, temperature, 6) for seed in range(3) for temperature in (0.0, 0.5, 2.0)]
    alone = [generate([request])[0].token_ids for request in requests]
    assert [one.token_ids for one in generate(requests)] == alone


@given(st.lists(st.integers(BLANK, 12), max_size=10))
def test_only_blocks_that_must_move_leave_their_place(sources):
    places = compacted(np.array(sources, dtype=np.int64)).tolist()
    assert sorted(places) == list(range(len(sources)))
    assert all(sources[places.index(source)] == source for source in sources if 0 <= source < len(sources))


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
    assert shapes == [(3,), *((rows,) for rows in unfinished)]
    assert unfinished[-1] < max(unfinished)


def ragged_requests(count):
    return [Request([1, 5, 4 + seed % 9][: 2 + seed % 2], seed, 1.0, 3 + 37 * seed % 90) for seed in range(count)]


def endless_engine(folder, **system):
    return decoding.TransformersEngine(
        EngineSetup(folder, torch.device("cpu"), torch.float32, [-1], 128, SystemConfig(**system))
    )


def rows_by_pass(engine, requests):
    rows, decode = [], engine._decoder.decode
    engine._decoder.decode = lambda inputs, cache: rows.append((len(inputs), cache.stores)) or decode(inputs, cache)
    return [completion.token_ids for completion in engine.generate(requests)], rows


def test_a_waiting_request_takes_the_place_of_a_finished_one(models):
    requests = ragged_requests(32)
    _, passes = rows_by_pass(endless_engine(models(), engine_sequences=8), requests)
    in_whole_batches = sum(max(request.max_new_tokens for request in requests[at : at + 8]) for at in range(0, 32, 8))
    assert max(rows for rows, _ in passes) == 8
    assert len(passes) < 0.75 * in_whole_batches


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_cache_keeps_to_its_cap_and_changes_no_token(models, kind):
    def cache_bytes(passes):
        return sum(store[:-1].nbytes for layer in passes[0][1] for store in layer)

    tokens, passes = rows_by_pass(endless_engine(models(kind)), ragged_requests(12))
    cap = cache_bytes(passes) / 3
    capped_tokens, capped = rows_by_pass(
        endless_engine(models(kind), engine_cpu_cache_gib=cap / 2**30), ragged_requests(12)
    )
    assert (capped_tokens, cache_bytes(capped) <= cap) == (tokens, True)


def test_a_pass_reads_the_device_once_and_does_no_python_work_per_row(models):
    def calls(rows, length):
        counts, requests = (
            Counter(),
            [Request([1, 4 + row % 20, 4 + row // 20], row, 1.0, length) for row in range(rows)],
        )
        sys.setprofile(
            lambda frame, event, function: counts.update([function.__name__ if event == "c_call" else event])
        )
        try:
            engine.generate(requests)
        finally:
            sys.setprofile(None)
        return counts

    engine = endless_engine(models())
    calls(2, 14)
    few, many = (calls(rows, 14) - calls(rows, 4) for rows in (4, 100))  # ten passes
    assert few["call"] == many["call"]
    assert sum(many[name] for name in ("cpu", "item", "tolist")) == 10


@pytest.mark.parametrize(
    ("engine", "follows"),
    [
        ("transformers", True),
        ("tests.stored.release_1.engine_v1:PlainEngine", False),
        ("tests.replay.forgeries:Reseeded", False),
        ("tests.replay.forgeries:OneSeed", False),
        ("tests.replay.forgeries:ReseededWhenDecoding", False),
    ],
)
def test_whether_an_engine_follows_the_sampling_rule_is_measured(models, job, engine, follows):
    generate = contract.Rig(models(), job, engine).engine.generate
    assert follows_sampling_rule(generate, miniature.VOCABULARY, 64) == follows


def test_a_weight_sent_twice_is_refused():
    with pytest.raises(RunFailed, match="does not expect or already has"):
        list(require_complete([("a", torch.ones(1))] * 2, ["a"]))


def test_each_device_has_a_compile_cache_of_its_own(monkeypatch, tmp_path):
    roots = set()
    for index in (0, 1, 1):
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
        for _ in range(2):  # a second engine in the process finds the same
            stages._separate_compile_cache(torch.device("cuda", index))
            roots.add(os.environ["VLLM_CACHE_ROOT"])
    assert roots == {str(tmp_path / "cuda-0"), str(tmp_path / "cuda-1")}


@pytest.mark.parametrize("asked", [False, True])
def test_batch_invariance_is_on_before_a_gpu_engine_starts(monkeypatch, asked):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    system = SystemConfig(engine="builtins:id", engine_batch_invariant=asked)
    stages.start_engine(EngineSetup(None, torch.device("cuda", 0), torch.bfloat16, [], 8, system))
    assert ("VLLM_BATCH_INVARIANT" in os.environ) == asked


@pytest.mark.vllm
@pytest.mark.parametrize(("experts", "ranks"), [(256, 32), (7, 3), (4, 4)])
def test_own_experts_are_those_that_vllm_gives_a_rank(experts, ranks):
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    for rank in range(2 * ranks):
        local = determine_expert_map(ranks, rank % ranks, experts)[1]
        assert list(EngineLayout(ranks, True).own_experts(rank, experts)) == (local >= 0).nonzero()[:, 0].tolist()


def test_vllm_is_never_silently_replaced(models, job, monkeypatch):
    monkeypatch.setattr(stages.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match="no vLLM"):
        contract.Rig(models(), job, "vllm")


@pytest.mark.vllm
def test_a_subclass_of_our_vllm_engine_refuses_the_same_options(models):
    from reasoning_grpo.rollout.vllm.engine import VllmEngine

    system = SystemConfig(engine="vendor:Tuned", engine_options={"logprobs_mode": "raw_logprobs"})
    with refused("system.engine_options"):
        type("Tuned", (VllmEngine,), {})(EngineSetup(models(), torch.device("cpu"), torch.float32, [0], 64, system))
