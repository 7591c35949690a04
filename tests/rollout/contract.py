"""What any engine must do. To check your own, from the checkout and after `scripts/install.sh --dev`:

    python -m tests.rollout.contract my_module:MyEngine [--architecture qwen3_moe] [system.key=value ...]

It makes a miniature model, prints a line for each clause, and exits with 1 if one fails. It also runs under torchrun.
"""

import argparse
import math
import os
import sys
import tempfile
import traceback
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.distributed.job import STORE_VARIABLE, join_job
from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.launch.torchrun import rank_environment
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.models.weights import as_bits, checkpoint_tensors
from reasoning_grpo.records import Request
from reasoning_grpo.rollout.engine import EngineLayout, EngineSetup, start_engine
from reasoning_grpo.training.trainer import Trainer
from tests import miniature, plain
from tests.miniature import END_TURN, EOS, VOCABULARY
from tests.training.parity import synced

TEMPERATURE = 0.6
LONG_PROMPT = [1] + [4 + number % 17 for number in range(150)]  # longer than any cache block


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
        stop_ids = Tokens(folder, self.config).stop_ids
        self.engine = start_engine(EngineSetup(folder, job.device, job.dtype, stop_ids, 256, self.config.system))
        self.tolerance = 1e-4 if job.dtype == torch.float32 else 0.15

    def sample(self, prompt, count, length=8, temperature=TEMPERATURE):
        return self.engine.generate([Request(prompt, seed, temperature, length) for seed in range(count)])

    def groups(self):
        """One from each rank's engine."""
        completions = [(one.token_ids, one.logprobs) for one in self.sample(LONG_PROMPT, 4)]
        return self.job.gather(plain.group(self.job.rank, LONG_PROMPT, completions, [1.5, -0.5, -0.5, -0.5]))


def logprobs_are_of_the_tempered_whole_vocabulary(rig):
    prompts = [LONG_PROMPT, [1, 5], [1, 9, 9, 4]] * 4
    completions = rig.engine.generate([Request(p, seed, TEMPERATURE, 4 + seed) for seed, p in enumerate(prompts)])
    pairs = [(prompt, one.token_ids) for prompt, one in zip(prompts, completions, strict=True)]
    for one, expected in zip(completions, plain.logprobs(plain.load(rig.folder), pairs, TEMPERATURE), strict=True):
        assert one.logprobs == pytest.approx(expected.tolist(), abs=rig.tolerance)


def samples_follow_the_distribution(rig):
    """The model's generation config asks for top-k 2, which must have no effect."""
    counts = Counter(one.token_ids[0] for one in rig.sample([1, 5], 1000, length=1, temperature=1.5))
    pairs = [([1, 5], [token]) for token in range(VOCABULARY)]
    expected = 1000 * torch.cat(plain.logprobs(plain.load(rig.folder), pairs, 1.5)).exp()
    chi_squared = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected.tolist()))
    assert chi_squared < 70  # passed once in 10,000 by chance, at 31 degrees of freedom


def seeds_decide_the_samples(rig):
    first = [one.token_ids for one in rig.sample([1, 5], 8, temperature=1.0)]
    assert len(set(map(tuple, first))) > 4
    assert [one.token_ids for one in rig.sample([1, 5], 8, temperature=1.0)] == first
    assert rig.engine.generate([Request([1, 5], 7, 1.0, 8)])[0].token_ids == first[7]  # whatever the batch


def every_stop_id_ends_an_answer_even_in_the_last_slot(rig):
    completions = rig.sample([1, 5], 400, length=2, temperature=2.0)
    for one in completions:
        assert one.finished == (one.token_ids[-1] in (EOS, END_TURN))
        assert not {EOS, END_TURN} & set(one.token_ids[:-1])
        assert len(one.logprobs) == len(one.token_ids)
        assert one.finished or len(one.token_ids) == 2
    assert {(one.token_ids[-1], len(one.token_ids)) for one in completions if one.finished} == {
        (stop, length) for stop in (EOS, END_TURN) for length in (1, 2)
    }


def greedy_output_survives_sleep_and_every_weight_is_loaded(rig):
    model = plain.load(rig.folder)
    weights = {name: one.to(rig.job.device, rig.job.dtype) for name, one in checkpoint_tensors(model).items()}
    (before,) = rig.sample(LONG_PROMPT, 1, temperature=0.0)
    logits = model(torch.tensor([LONG_PROMPT + before.token_ids])).logits[0, len(LONG_PROMPT) - 1 : -1]
    assert (logits.amax(-1) - logits[range(len(logits)), before.token_ids]).max() < rig.tolerance  # up to near ties
    rig.engine.load_weights((name, torch.full_like(tensor, 0.5)) for name, tensor in weights.items())
    assert rig.sample([1, 5], 1, length=1)[0].logprobs == pytest.approx([-math.log(VOCABULARY)], abs=rig.tolerance)
    rig.engine.sleep()
    rig.engine.load_weights(weights.items())
    assert rig.sample(LONG_PROMPT, 1, temperature=0.0)[0].token_ids == before.token_ids
    logprobs_are_of_the_tempered_whole_vocabulary(rig)


def it_follows_the_trainer_and_stale_weights_trip_the_guard(rig):
    trainer = Trainer(rig.config, rig.folder, rig.job)
    start = rig.sample(LONG_PROMPT, 4)
    for step in (1, 2, 3):
        groups = rig.groups()
        rig.engine.sleep()
        assert trainer.update(step, groups)["logprob_gap"] < rig.tolerance
        rig.engine.load_weights(
            (name, one.to(rig.job.device)) for name, one in synced(rig.folder, rig.job, trainer).items()
        )
    assert abs(rig.sample(LONG_PROMPT, 4)[0].logprobs[0] - start[0].logprobs[0]) > 0.01

    trainer.update(4, rig.groups())  # the control: this update is not synced
    with pytest.raises(RunFailed, match="a weight sync failed"):
        for step in range(5, 6 if rig.job.dtype == torch.float32 else 15):  # bfloat16's limit lets a few through
            trainer.update(step, rig.groups())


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
        patch.setattr(rig.engine.llm, "reset_prefix_cache", lambda: False)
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
            patch.setattr("reasoning_grpo.rollout.vllm_cpu.repack_weights", lambda model: None)  # the head stays stale
            load(iter)
    engine.load_weights(checkpoint_tensors(plain.load(rig.folder).to(rig.job.device, rig.job.dtype)).items())


def a_quantised_layer_is_not_read_back(rig):
    """One layer is made to store its weight as an FP8 kernel would, since not every device has one."""
    from reasoning_grpo.rollout.vllm_readback import Readback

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
    samples_follow_the_distribution,
    seeds_decide_the_samples,
    every_stop_id_ends_an_answer_even_in_the_last_slot,
    greedy_output_survives_sleep_and_every_weight_is_loaded,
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", help="module:Class, vllm or transformers")
    parser.add_argument("overrides", nargs="*", metavar="system.key=value", help="the precision is fp32 unless set")
    parser.add_argument("--architecture", default="llama", choices=miniature.TRAINABLE)
    options, failures = parser.parse_intermixed_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        if "RANK" not in os.environ:
            alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", STORE_VARIABLE: f"{scratch}/store"}
            os.environ |= rank_environment(1) | alone
        folder = miniature.save_model(options.architecture, Path(scratch) / "model")
        system = load_config("tiny", options.overrides).system
        with join_job(system.model_copy(update={"precision": "fp32"}) if system.precision == "auto" else system) as job:
            rig, is_vllm = Rig(folder, job, options.engine, *options.overrides), options.engine == "vllm"
            for clause in [*VLLM_CLAUSES, *CONTRACT, an_incomplete_sync_is_refused] if is_vllm else CONTRACT:
                try:
                    clause(rig)
                    print("ok    ", clause.__name__.replace("_", " "), flush=True)
                except (Exception, pytest.fail.Exception):
                    failures += 1
                    print("FAILED", clause.__name__.replace("_", " "), flush=True)
                    traceback.print_exc()
            job.barrier()
            rig.engine.close()
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
