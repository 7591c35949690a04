import json
import sys
from itertools import product

import pytest
import yaml

from tests.guides.pages import ROOT


@pytest.fixture
def workplace(tmp_path, monkeypatch, hide_packages):
    """An empty working folder with the checkout's examples on its path, and no vLLM, as after a plain install."""
    hide_packages("vllm")
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # a run's seed
    monkeypatch.setattr("secrets.token_hex", lambda size: "00" * size)  # a submission's nonce
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    return tmp_path


@pytest.fixture(scope="session")
def few_puzzles(tmp_path_factory):
    """The keys of `data` for a small file of problems, since generating those of `puzzle` takes seconds."""
    path = tmp_path_factory.mktemp("puzzles") / "few.jsonl"
    with path.open("w") as file:
        for a, b, c in product(range(1, 6), repeat=3):
            if 1 <= b + c - a <= 6:
                row = {"question": f"Find n from 1 to 6 so that n + {a} - {b} - {c} = 0.", "answer": str(b + c - a)}
                print(json.dumps(row), file=file)
    return {"train": str(path), "eval": None, "holdout": 24, "train_sha256": None, "eval_sha256": None}


@pytest.fixture
def short_benchmark(workplace, few_puzzles, monkeypatch):
    """A consortium's closed benchmark: `puzzle` with little work, and a target that its first evaluation passes."""
    definition = yaml.safe_load((ROOT / "configs/benchmarks/puzzle.yaml").read_text())
    definition |= {"benchmark": "short", "prompts_per_step": 4}
    definition["data"] |= few_puzzles
    definition["rollout"]["max_new_tokens"] = 40
    definition["eval"] |= {"target": 0.01, "first_samples": 16, "every_samples": 16}
    (workplace / "consortium").mkdir()
    (workplace / "consortium/short.yaml").write_text(yaml.safe_dump(definition))
    monkeypatch.setenv("REASONING_GRPO_BENCHMARKS", str(workplace / "consortium"))
    return "short"
