"""`doctor`'s clauses for an engine, and some stricter ones, on the tests' miniature models:

    python -m tests.rollout.contract my_module:MyEngine [--architecture qwen3_moe] [system.key=value ...]

It prints a line for each clause, and exits with 1 if one fails. It also runs under torchrun.
"""

import argparse
import os
import sys
import tempfile
import traceback
from itertools import islice
from pathlib import Path

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.distributed.layout import EngineLayout, Layout
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.launch.stages import RankContext, start_engine, start_learner
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.models.weights import as_bits, checkpoint_tensors
from reasoning_grpo.records import Request
from reasoning_grpo.rollout.engine import EngineSetup
from reasoning_grpo.tools.doctor.checks import CHECKS
from reasoning_grpo.tools.doctor.engine_checks import LONG_PROMPT, TEMPERATURE, EngineChecks
from reasoning_grpo.training.guard import Guard
from tests import miniature, plain
from tests.training.parity import synced


class Rig:
    def __init__(self, folder, job, engine, *overrides):
        settings = {"division": "open", "system.engine": engine, "system.ranks": job.ranks}
        settings |= {
            "rollout.temperature": TEMPERATURE,
            "rollout.stop_at_newline": False,
            "optimizer.learning_rate": 0.002,
        }
        settings |= {"system.engine_memory": 0.1, "system.engine_cpu_cache_gib": 0.1}
        settings |= dict(one.partition("=")[::2] for one in overrides)
        self.config = load_config("tiny", [f"{key}={value}" for key, value in settings.items()])
        self.folder, self.job = folder, job
        self.stop_ids = stop_ids = Tokens(folder, self.config).stop_ids
        self.rank = RankContext(self.config, None, folder, job, Layout(job.ranks, shards=job.ranks))
        self.engine = start_engine(EngineSetup(folder, job.device, job.dtype, stop_ids, 256, self.config.system))
        self.tolerance = 1e-4 if job.dtype == torch.float32 else 0.15

    def sample(self, prompt, count, length=8, temperature=TEMPERATURE):
        return self.engine.generate([Request(prompt, seed, temperature, length) for seed in range(count)])

    def groups(self, prompt=LONG_PROMPT):
        """One from each rank's engine."""
        completions = [(one.token_ids, one.logprobs) for one in self.sample(prompt, 4)]
        return self.job.everyone.all_gather(plain.group(self.job.rank, prompt, completions, [1.5, -0.5, -0.5, -0.5]))


def logprobs_are_of_the_tempered_whole_vocabulary(rig):
    prompts = [LONG_PROMPT, [1, 5], [1, 9, 9, 4]] * 4
    completions = rig.engine.generate([Request(p, seed, TEMPERATURE, 4 + seed) for seed, p in enumerate(prompts)])
    pairs = [(prompt, one.token_ids) for prompt, one in zip(prompts, completions, strict=True)]
    for one, expected in zip(completions, plain.logprobs(plain.load(rig.folder), pairs, TEMPERATURE), strict=True):
        assert one.logprobs == pytest.approx(expected.tolist(), abs=rig.tolerance)


def doctors(clause):
    def run(rig):
        result = getattr(EngineChecks(rig.rank, rig.engine, rig.stop_ids), clause)()
        # The sampling rule is optional, but the docs promise it of our own engine, and of vLLM on a GPU.
        is_promised = rig.engine.name == "transformers" or (rig.engine.name, rig.job.device.type) == ("vllm", "cuda")
        is_optional = clause == "sampling_rule" and not is_promised
        assert result.status == "passed" or (is_optional and result.status == "warning"), result.message

    run.__name__ = clause
    return run


def it_follows_the_trainer_and_stale_weights_trip_the_guard(rig):
    learner = start_learner(rig.rank, Guard.of(rig.config.rollout, rig.job.precision))
    start = rig.sample(LONG_PROMPT, 4)
    for step in (1, 2, 3):
        groups = rig.groups()
        rig.engine.sleep()
        assert learner.update(step, groups)["logprob_gap"] < rig.tolerance
        rig.engine.load_weights(
            (name, one.to(rig.job.device)) for name, one in synced(rig.folder, rig.job, learner).items()
        )
    assert abs(rig.sample(LONG_PROMPT, 4)[0].logprobs[0] - start[0].logprobs[0]) > 0.01

    # The control: this update is not synced. It has a new prompt, since the model may be sure of the first by now.
    learner.update(4, rig.groups(other := [1, 9, 9, 4]))
    with pytest.raises(RunFailed, match="a weight sync failed"):
        for step in range(5, 6 if rig.job.dtype == torch.float32 else 15):  # bfloat16's limit lets a few through
            learner.update(step, rig.groups(other))


def an_incomplete_sync_is_refused(rig):
    weights = checkpoint_tensors(plain.load(rig.folder).to(rig.job.device))
    del weights["model.norm.weight"]
    with pytest.raises(RunFailed, match=r"left out 1 tensors, such as model\.norm\.weight"):
        rig.engine.load_weights(weights.items())


def vllm_guards_fire(rig):
    (echo,) = rig.engine.llm.generate([{"prompt_token_ids": LONG_PROMPT}], _one_token(), use_tqdm=False)
    assert echo.prompt_token_ids == LONG_PROMPT
    weights = checkpoint_tensors(plain.load(rig.folder).to(rig.job.device))
    rig.engine.sleep()
    with pytest.raises(RunFailed, match="after it slept"):
        rig.sample([1], 1)
    rig.engine.load_weights(weights.items())
    with pytest.MonkeyPatch.context() as patch:
        scheduler = rig.engine.llm.llm_engine.engine_core.engine_core.scheduler
        patch.setattr(scheduler, "reset_connector_cache", lambda: False)  # as if offloaded keys could not be cleared
        with pytest.raises(RunFailed, match="prefix cache"):
            rig.engine.load_weights(weights.items())


def vllm_is_read_back_tensor_by_tensor(rig):
    """Each in turn is moved by the smallest step of its precision, after the sync's checksums have seen it."""
    engine, reload = rig.engine, rig.engine.llm.collective_rpc
    weights = checkpoint_tensors(plain.load(rig.folder).to(rig.job.device, rig.job.dtype))

    def load(alter):
        def altered(method, kwargs):
            return reload(method, kwargs={"weights_iterator": alter(kwargs["weights_iterator"])})

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine.llm, "collective_rpc", altered)
            engine.load_weights(weights.items())

    assert engine.readback.unread == []
    for name in weights:
        nudged = (as_bits(weights[name]) + 1).view(weights[name].dtype)
        with pytest.raises(RunFailed, match=rf"for 1 tensors, such as .*{name}"):
            load(lambda stream: (dict(stream) | {name: nudged}).items())  # noqa: B023
    with pytest.raises(RunFailed, match="before it had taken all"):
        load(lambda stream: islice(stream, 3))
    if engine.llm.llm_engine.model_config.hf_config.tie_word_embeddings and rig.job.device.type == "cpu":
        weights["model.embed_tokens.weight"] += 1
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RunFailed, match="embed_tokens"):
            patch.setattr("reasoning_grpo.rollout.vllm.cpu.repack_weights", lambda model: None)  # the head stays stale
            load(iter)
    engine.load_weights(checkpoint_tensors(plain.load(rig.folder).to(rig.job.device, rig.job.dtype)).items())


def a_quantised_layer_is_not_read_back(rig):
    """One layer is made to store its weight as an FP8 kernel would, since not every device has one."""
    from reasoning_grpo.rollout.vllm.readback import Readback

    def unread(model):
        with pytest.MonkeyPatch.context() as patch:
            layer = model.model.layers[0].self_attn.o_proj
            patch.setitem(layer._parameters, "weight", layer.weight.to(torch.float8_e4m3fn))
            return Readback(model, rig.engine._shapes, EngineLayout(), 0).unread

    assert rig.engine.llm.apply_model(unread) == [["model.layers.0.self_attn.o_proj.weight"]]


def _one_token():
    from vllm import SamplingParams

    return SamplingParams(max_tokens=1, detokenize=False)


# The last leaves the engine with other weights.
CONTRACT = [
    logprobs_are_of_the_tempered_whole_vocabulary,
    *(doctors(name.replace(" ", "_")) for name, check in CHECKS.items() if check.subject == "engine"),
    it_follows_the_trainer_and_stale_weights_trip_the_guard,
]


def vllm_takes_its_options(rig):
    config = rig.engine.llm.llm_engine.vllm_config.scheduler_config
    assert config.max_num_seqs == rig.config.system.engine_options.get(
        "max_num_seqs", rig.config.system.engine_sequences
    )
    for option, message in (("blok_size=16", "Did you mean block_size"), ("block_size=many", "refused its")):
        with pytest.raises(BadInput, match=message):
            Rig(rig.folder, rig.job, "vllm", f"system.engine_options.{option}")


VLLM_CLAUSES = [
    vllm_takes_its_options,
    vllm_guards_fire,
    vllm_is_read_back_tensor_by_tensor,
    a_quantised_layer_is_not_read_back,
]


def holds(clause, rig):
    try:
        clause(rig)
    except (Exception, pytest.fail.Exception):
        print("FAILED", clause.__name__.replace("_", " "), flush=True)
        traceback.print_exc()
        return False
    print("ok    ", clause.__name__.replace("_", " "), flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", help="module:Class, vllm or transformers")
    parser.add_argument("overrides", nargs="*", metavar="system.key=value", help="the precision is fp32 unless set")
    parser.add_argument("--architecture", action="append", choices=miniature.TRAINABLE)
    options, failures = parser.parse_intermixed_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        if "RANK" not in os.environ:
            alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/store"}
            os.environ |= rank_environment(1) | alone
        folders = [miniature.save_model(kind, Path(scratch) / kind) for kind in options.architecture or ["llama"]]
        system = load_config("tiny", options.overrides).system
        with join_job(system.model_copy(update={"precision": "fp32"}) if system.precision == "auto" else system) as job:
            rigs = []  # all are kept, since vLLM takes the process groups with it when it is collected
            for folder in folders:
                rigs.append(rig := Rig(folder, job, options.engine, *options.overrides))
                is_vllm = options.engine == "vllm"
                clauses = [*VLLM_CLAUSES, *CONTRACT, an_incomplete_sync_is_refused] if is_vllm else CONTRACT
                failures += sum(not holds(clause, rig) for clause in clauses)
                if is_vllm:  # its models share their rotary tables, which the refused sync has left unusable
                    sys.modules["vllm.model_executor.layers.rotary_embedding"]._ROPE_DICT.clear()
            job.barrier()
            rig.engine.close()
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
