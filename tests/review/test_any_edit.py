"""Deleting or changing any one thing in an honest run is caught, or decides nothing."""

import copy
import json
import random
import shutil
from fnmatch import fnmatchcase

import pytest
import yaml

from reasoning_grpo.commands.run import run
from reasoning_grpo.config import load_config
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.log import MARK, read_log
from reasoning_grpo.tools.review.audit.run_audit import audit_run
from reasoning_grpo.tools.review.rules.check import check_log
from reasoning_grpo.tools.review.rules.run_rules import run_findings
from tests.conftest import ranks_in_this_process

# As "what was done: file: event or field". The manual gives this list in words.
DECIDE_NOTHING = [
    # mlperf-logging's own fields, and remarks
    *(f"*: result.txt: *.{field}" for field in ("namespace", "event_type", "file", "lineno", "unit", "meaning")),
    # events that only mark a time
    *(f"change: result.txt: {key}.value" for key in ("*_start", "*_stop", "weights_update")),
    # how the work was laid out
    *(f"change: result.txt: {key}.value" for key in ("*_parallelism", "weight_shards", "gradient_accumulation_steps")),
    "change: result.txt: config_filename.value",
    "*: result.txt: cpu_threads*",
    # an outsider cannot know this, and `replay` tests that
    "change: result.txt: cache_clear.value",
    "change: result.txt: model_sha256.value",
    "change: result.txt: follows_sampling_rule.value",
    # a submission holds the source, and a lone run does not
    "change: result.txt: source_sha256.value",
    # keys that no run uses
    *(f"*: config.yaml: {key}" for key in ("output_dir", "resume", "bench*", "evaluate*")),
    "delete: config.yaml: prompt.chat_options",
    *(f"delete: config.yaml: system.{key}" for key in ("engine_options", "trainer_options")),
    "*: manifest.json: verifier_version",
    # a text that keeps its verdict, which `replay` holds to its token ids
    "change: step_*.jsonl: completion*",
]
OF_EVERY_EVENT = ("namespace", "time_ms", "event_type", "key", "metadata", "file", "lineno")
FILES = ["result.txt", "config.yaml", "metrics.jsonl", "data/manifest.json", "data/train.jsonl", "data/eval.jsonl"]
FILES += ["rollouts/step_000004.jsonl", "evals/step_000004.jsonl"]


def load(path):
    if path.suffix in (".yaml", ".json"):
        return [yaml.safe_load(path.read_text())]
    return [json.loads(line.removeprefix(MARK)) for line in path.read_text().splitlines()]


def save(path, rows):
    mark = MARK if path.suffix == ".txt" else ""
    text = (
        yaml.safe_dump(*rows)
        if path.suffix == ".yaml" and rows
        else "".join(f"{mark}{json.dumps(row)}\n" for row in rows)
    )
    path.write_text(text)


def places(value, path=()):
    """The path to each part, the whole included."""
    yield path
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        yield from places(part, (*path, key))


def other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * value + 1
    return f"{value}a" if isinstance(value, str) else 3


def edits(rows, is_log, noise):
    """One of each kind, at a random one of its places."""
    by_kind = {}
    for number, row in enumerate(rows):
        for path in places(row):
            names = [key if isinstance(key, str) else "N" for key in ((row["key"], *path) if is_log else path)]
            if is_log and path and path[-1] in OF_EVERY_EVENT and row["key"] not in ("run_start", "run_stop"):
                names[0] = "any"
            by_kind.setdefault(".".join(names), []).append((number, *path))
    for kind, paths in by_kind.items():
        for action in ("delete", "change"):
            *outer, last = noise.choice(paths)
            edited = holder = copy.deepcopy(rows)
            for key in outer:
                holder = holder[key]
            if action == "delete":
                del holder[last]
            else:
                holder[last] = other(holder[last])
            yield action, kind, edited


@pytest.fixture(scope="module")
def honest_run(job, benchmark_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    settings = ["eval.target=0.3", "eval.first_samples=64"]  # it passes its second evaluation
    with ranks_in_this_process(job):
        assert run(load_config(str(benchmark_file), [*settings, f"output_dir={folder}"]), "sevens", Node()) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_each_edit_is_caught_or_listed(honest_run, tmp_path, verifier, name):
    shutil.copytree(honest_run, tmp_path, dirs_exist_ok=True)
    path = tmp_path / name

    def passes():
        log = read_log(tmp_path)
        if any(finding.is_failure for finding in run_findings(log)):  # the quickest come first
            return False
        return audit_run(log, verifier).passed and check_log(log).passed

    assert passes()
    rows, passing = load(path), []
    for action, kind, edited in edits(rows, name == "result.txt", random.Random(0)):
        save(path, edited)
        if (
            not any(fnmatchcase(label := f"{action}: {path.name}: {kind}", pattern) for pattern in DECIDE_NOTHING)
            and passes()
        ):
            passing.append(label)
    assert passing == []
