"""A released version of the rules never changes. To change what these digests cover, add a version."""

import hashlib
import json
import shutil
import tomllib
from dataclasses import asdict

import pytest

from reasoning_grpo.config import definitions
from reasoning_grpo.config.rules import RULES
from reasoning_grpo.config.schema import KEYS
from tests.processes import ROOT

FIRST = ["tiny", "gsm8k", "openmath", "deepseek_v3"]
THIRD = [*FIRST, "gsm8k_small", "deepscaler", "qwen3_30b"]
BENCHMARKS = {1: FIRST, 2: FIRST, 3: THIRD, 4: [*THIRD, "puzzle"], 5: [*THIRD, "puzzle", "guess"]}
DIGESTS = {
    1: "9ac93608d7fb29de",
    2: "028d1020d977cfc0",
    3: "df3cc8bbb7605a57",
    4: "12c03480c5511241",
    5: "1add674b983ad4f8",
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def rules_digest(version):
    """Hash what the rules require, and each benchmark's recipe under them. Free keys may still be tuned."""
    keys = sorted(RULES[version].config_keys)
    configs = [definitions.shipped_benchmark(name, version) for name in BENCHMARKS[version]]
    recipes = [[config.value(key) for key in keys if KEYS[key].kind != "free"] for config in configs]
    requirements = {name: value for name, value in asdict(RULES[version]).items() if value}  # later ones add flags
    return digest([requirements, keys, recipes])


@pytest.mark.parametrize("version", DIGESTS)
def test_released_rules_are_unchanged(version):
    assert rules_digest(version) == DIGESTS[version]


def test_a_changed_benchmark_shows(tmp_path, monkeypatch):
    configs = shutil.copytree(definitions.CONFIGS, tmp_path / "configs", ignore=shutil.ignore_patterns("models"))
    guess = configs / "benchmarks/guess.yaml"
    guess.write_text(guess.read_text().replace("target: 0.8", "target: 0.7"))
    monkeypatch.setattr(definitions, "CONFIGS", configs)
    assert [version for version in DIGESTS if rules_digest(version) != DIGESTS[version]] == [5]


@pytest.mark.slow
def test_the_words_of_grading_contract_5_are_unchanged():
    lists = tomllib.loads((ROOT / "reasoning_grpo/verifier/words.toml").read_text(encoding="utf-8"))
    assert digest(lists) == "91cc372a212c6039"
