import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from reasoning_grpo.algorithm import sampling
from reasoning_grpo.algorithm.sampling import noised_logits, request_states, sample_tokens
from tests.processes import DEADLINE, ROOT


def murmur3(data):
    """MurmurHash3_x86_32 with seed 0, for whole words, in Python's integers."""

    def rotated(word, bits):
        return ((word % 2**32) << bits | (word % 2**32) >> (32 - bits)) % 2**32

    state = 0
    for (word,) in struct.iter_unpack("<I", data):
        state = (5 * rotated(state ^ (rotated(word * 0xCC9E2D51, 15) * 0x1B873593), 13) + 0xE6546B64) % 2**32
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state


def test_the_tests_own_hash_gives_the_published_values():
    assert [murmur3(data) for data in (b"", bytes(4), b"\x21\x43\x65\x87")] == [0, 0x2362F9DE, 0xF55B516B]


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**18))
def test_the_noise_is_that_of_the_formula(seed, position):
    uniforms = [(murmur3(struct.pack("<QII", seed, position, token)) + 0.5) / 2**32 for token in range(20)]
    states = request_states(torch.tensor([seed]), torch.tensor([position]))
    noise = noised_logits(torch.zeros(1, 20), states, 1.0)[0]
    assert noise.tolist() == pytest.approx([-math.log(-math.log1p(-uniform)) for uniform in uniforms], abs=1e-3)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_the_draws_follow_the_softmax(temperature, varied):
    draws, logits = 100_000, torch.linspace(-1.5, 1.5, 24)
    counting, same = torch.arange(draws), torch.full([draws], 7)
    seeds, positions = (counting, same) if varied == "seeds" else (same, counting)
    observed = sample_tokens(logits.expand(draws, -1), seeds, positions, temperature).bincount(minlength=24)

    def p_value(assumed):
        return chisquare(observed, draws * (logits.double() / assumed).softmax(-1)).pvalue

    assert p_value(1.1 * temperature) < 1e-6 < 1e-3 < p_value(temperature)


def test_a_row_depends_on_no_other_and_zero_is_greedy(monkeypatch):
    logits = torch.randn(9, 50, generator=torch.Generator().manual_seed(0)).index_fill_(1, torch.arange(5), -torch.inf)
    seeds, positions, temperatures = torch.arange(9), torch.arange(9) + 3, torch.tensor([0.0, 1.0, 2.0] * 3)
    alone = [sample_tokens(logits[[row]], seeds[[row]], positions[[row]], float(temperatures[row])) for row in range(9)]
    monkeypatch.setattr(sampling, "CPU_CHUNK_LOGITS", 200)
    together = sample_tokens(logits, seeds, positions, temperatures)
    assert together.tolist() == torch.cat(alone).tolist()
    assert together[::3].tolist() == logits.argmax(-1)[::3].tolist()
    assert together.min() >= 5


@pytest.mark.gpu
def test_a_gpu_draws_the_same_tokens():
    logits, numbers = torch.randn(64, 5000, generator=torch.Generator().manual_seed(0)), torch.arange(64)
    assert (
        sample_tokens(logits.cuda(), numbers, numbers, 0.7).tolist()
        == sample_tokens(logits, numbers, numbers, 0.7).tolist()
    )


@pytest.mark.vllm
def test_vllms_gpu_sampler_follows_the_rule():
    path = os.pathsep.join([str(ROOT), str(Path(sys.prefix) / "triton")])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    subprocess.run(
        [sys.executable, "-m", "tests.algorithm.vllm_sampler"], env=environment, timeout=DEADLINE, check=True
    )
