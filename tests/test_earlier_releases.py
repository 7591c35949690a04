"""What an earlier release stored opens whole, and is judged by the rules that it ran under."""

import json
import os
import random
import shutil
from dataclasses import replace
from itertools import islice

import pytest
import torch
from safetensors.numpy import load_file

from reasoning_grpo.config import definitions, load_config
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import KEYS, RECIPE_KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.output.folder import FORMAT_VERSION
from reasoning_grpo.output.log import read_log
from reasoning_grpo.rollout.transformers.batch import Batch
from reasoning_grpo.tools.review.run_sets import find_run_sets
from reasoning_grpo.tools.review.scoring.ranking import contest_key
from reasoning_grpo.tools.review.scoring.references import References, shipped_references
from reasoning_grpo.tools.review.scoring.set_score import score_runs
from reasoning_grpo.verifier import CONTRACT_VERSION
from tests import comparing, plain
from tests.miniature import read_rows
from tests.processes import ROOT, command, warm_environment
from tests.review.conftest import unpack
from tests.tampering import rewrite, set_event

STORED = ROOT / "tests/stored/release_1"
SECOND = ROOT / "tests/stored/release_2"
THIRD = ROOT / "tests/stored/release_3"
FOURTH = ROOT / "tests/stored/release_4"
REFERENCES = STORED / "rcp_logs/gbs32"


def rules_of(out):
    return {(one["rule"], one["severity"]) for result in json.loads(out)["results"] for one in result["findings"]}


def confirmed_by(quick_cli, run):
    """Replay a run. Return the number of steps that were confirmed, and the evidence for their draws."""
    status, out, _ = quick_cli("replay", run, "--json")
    reply = json.loads(out.splitlines()[-1])
    assert (status, reply["confirmed"]) == (0, True), out
    return reply["confirmed_steps"], reply["evidence"]


def test_every_new_key_says_which_rules_brought_it():
    assert {name for name, key in KEYS.items() if key.since == 1} == read_yaml_values(STORED / "run/config.yaml").keys()
    stored = read_yaml_values(SECOND / "run/config.yaml").keys()
    assert {name for name, key in KEYS.items() if key.since <= 2} == stored | {
        "system.engine_options",
        "prompt.chat_options",
    }
    stored = read_yaml_values(THIRD / "run/config.yaml").keys()
    assert RULES[3].config_keys == stored | {"system.engine_options", "prompt.chat_options"}
    stored = read_yaml_values(FOURTH / "run/config.yaml").keys()
    assert RULES[4].config_keys == stored | {"system.engine_options", "system.trainer_options", "prompt.chat_options"}
    assert (RULES[RULES_VERSION].grading_contract, RULES[RULES_VERSION].run_format) == (
        CONTRACT_VERSION,
        FORMAT_VERSION,
    )


def test_configs_data_and_references_open():
    assert load_config(str(STORED / "run/config.yaml")).rollout.max_lag == 1
    assert load_config("tiny", [f"system={STORED / 'system.yaml'}"]).system.ranks == 8
    PreparedData(STORED / "run/data").require_intact()
    assert References.read(STORED / "rcp.json").rules_version == 1


@pytest.mark.slow
def test_an_earlier_run_is_checked_audited_and_drawn(cli, tmp_path):
    findings = rules_of(cli("check", STORED / "run", "--json")[1])
    assert ("earlier-rules", "warning") in findings
    assert {rule for rule, severity in findings if severity == "error"} == {"missed"}
    status, out, _ = cli("audit", STORED / "run", "--json")
    assert (status, rules_of(out)) == (0, {("earlier-rules", "warning")})
    assert cli("report", STORED / "run", "-o", tmp_path / "page.html")[0] == 0
    assert "under rules version 1" in (tmp_path / "page.html").read_text()


def test_a_later_change_of_the_benchmark_or_its_references_spares_earlier_runs(cli, tmp_path, monkeypatch):
    configs = shutil.copytree(definitions.CONFIGS, tmp_path / "configs")
    tiny, current = configs / "benchmarks/tiny.yaml", configs / "earlier_rules/2/tiny.json"
    tiny.write_text(tiny.read_text().replace("target: 0.6", "target: 0.7"))
    monkeypatch.setattr(definitions, "CONFIGS", configs)
    status, out, _ = cli("score", REFERENCES)
    assert (status, "under rules version 1" in out, "RCP test: Passed" in out) == (0, True, True), out
    assert shipped_references(read_log(REFERENCES / "result_0.txt")).rules_version == 1
    assert "differs in: verifier_version, rules_version" in cli("score", REFERENCES, "--rcp", current)[1]


def test_an_earlier_submission_needs_no_seed_draw_no_ranges_and_no_named_submitter(cli, submission, tmp_path):
    results = tmp_path / "earlier/results/cpu/tiny"
    shutil.copytree(REFERENCES, results, ignore=shutil.ignore_patterns("result_[345].txt"))
    for log in results.iterdir():
        set_event(log, "cache_clear", value=True)
        set_event(log, "opt_base_learning_rate", value=0.5)
        rewrite(
            log, lambda all: [one["value"].update(learning_rate=0.5) for one in all if one["key"] == "tracked_stats"]
        )
    fields = json.loads((submission.parents[2] / "systems/unnamed.json").read_text())
    (tmp_path / "earlier/systems").mkdir()
    (tmp_path / "earlier/systems/cpu.json").write_text(json.dumps(fields | {"submitter": "Acme"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(definitions, "CONFIGS", ROOT / "configs")
        status, out, _ = cli("score", results)
    assert (status, "RCP test: Passed" in out) == (0, True), out


def test_runs_under_different_rules_are_never_scored_together(cli, submission, tmp_path):
    for number, log in enumerate([submission / "result_0.txt", submission / "result_1.txt", STORED / "run/result.txt"]):
        shutil.copy(log, tmp_path / f"result_{number}.txt")
    status, out, _ = cli("score", tmp_path)
    assert (status, f"rules_version is None, but {RULES_VERSION}" in out) == (1, True)


@pytest.mark.parametrize(
    ("edit", "rule"),
    [(lambda line: "", "config"), (lambda line: line.replace(f'"value": {RULES_VERSION}', '"value": 99'), "format")],
)
def test_a_log_cannot_choose_its_rules(cli, submission, edit, rule):
    log = submission / "result_0.txt"
    log.write_text(
        "".join(edit(line) if '"rules_version"' in line else line for line in log.read_text().splitlines(True))
    )
    assert (rule, "error") in rules_of(cli("check", log, "--json")[1])
    assert ("verifier", "error") in rules_of(cli("audit", log, "--json")[1])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A hub's cache that holds the stored model. The stored benchmarks' problems are in the working folder."""
    cache = tmp_path / "hub/models--example--miniature"
    shutil.copytree(STORED / "model", cache / "snapshots" / ("0" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.chdir(STORED)
    return cache


@pytest.mark.slow
def test_its_checkpoint_and_engine_go_on_under_expert_parallelism(cli, cache, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    assert cli("export", run, tmp_path / "model")[0] == 0
    assert plain.load(tmp_path / "model").config.model_type == "qwen3_moe"

    settings = ["max_steps=4", "system.ranks=2", "system.expert_ranks=2", "resume=true", f"output_dir={run}"]
    with warm_environment(os.environ | {"HF_HUB_CACHE": str(cache.parent)}) as environment:
        process = command("run", "sevens.yaml", *settings, cwd=STORED, env=environment)
    assert (process.returncode, "Resuming after step 2" in process.stdout) == (1, True), process.stderr
    assert read_log(run).value("expert_parallelism") == 2
    for path in (STORED / "unbroken").iterdir():
        assert read_rows(run / "rollouts" / path.name) == read_rows(path)


@pytest.mark.slow
def test_the_second_releases_submission_keeps_its_score(cli):
    assert [cli(name, SECOND / "submission")[0] for name in ("check", "audit")] == [0, 0]
    status, out, _ = cli("score", SECOND / "submission")
    assert (status, "Score: 3.34 minutes" in out, "under rules version 2" in out) == (0, True, True), out
    assert References.read(SECOND / "rcp.json").rules_version == 2


def test_earlier_rules_allow_no_longer_lag(cli, tmp_path):
    log = shutil.copy(SECOND / "submission/results/cpu/tiny/result_0.txt", tmp_path / "result.txt")
    set_event(log, "rollout.max_lag", value=2)
    status, out, _ = cli("check", log, "--json")
    assert (status, ("config", "error") in rules_of(out)) == (1, True)


@pytest.fixture
def earlier_draws(monkeypatch):
    """Draw as the Transformers engine did before the sampling rule, so that a seed gives the stored samples."""

    def draws(batch):
        rows, seeds, _, temperatures = present_draws(batch)
        running = batch._seated[batch._is_running[batch._seated]]
        return rows, seeds, (batch._lengths - batch._prompt_lengths)[running], temperatures

    def by_inverse_cdf(logits, seeds, places, temperatures):
        numbers = (iter(random.Random(seed).random, None) for seed in seeds.tolist())
        points = torch.tensor(
            [next(islice(stream, place, None)) for stream, place in zip(numbers, places, strict=True)]
        )
        return ((logits / temperatures[:, None]).softmax(-1).cumsum(-1) <= points[:, None]).sum(-1)

    present_draws = Batch.draws
    monkeypatch.setattr(Batch, "draws", draws)
    monkeypatch.setattr("reasoning_grpo.rollout.transformers.session.sample_tokens", by_inverse_cdf)


def assert_as_stored(run, stored):
    """Figures that are sums of floats may differ from one processor to another."""
    assert comparing.records(stored).items() <= comparing.records(run).items()
    for path in stored.glob("rollout_tokens/*"):
        ours, theirs = load_file(run / "rollout_tokens" / path.name), load_file(path)
        assert (ours.keys(), ours["token_ids"].tolist()) == (theirs.keys(), theirs["token_ids"].tolist())
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)
    for ours, theirs in zip(comparing.metrics(run), comparing.metrics(stored), strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_one_segment_repeats_the_second_releases_run(quick_cli, cache, earlier_draws, tmp_path, lag):
    settings = ["max_steps=4", f"rollout.max_lag={lag}", f"output_dir={tmp_path / 'run'}"]
    assert quick_cli("run", SECOND / "sevens.yaml", *settings)[0] == 1
    assert_as_stored(tmp_path / "run", SECOND / f"unbroken/lag_{lag}")


@pytest.mark.slow
def test_the_second_releases_run_is_replayed_exported_and_resumed(quick_cli, cache, earlier_draws, tmp_path):
    run = shutil.copytree(SECOND / "run", tmp_path / "run")
    assert quick_cli("replay", run)[0] == quick_cli("export", run, tmp_path / "model")[0] == 0
    status, out, err = quick_cli("run", SECOND / "sevens.yaml", "max_steps=4", "resume=true", f"output_dir={run}")
    assert (status, "Resuming after step 2" in out) == (1, True), err
    assert_as_stored(run, SECOND / "unbroken/lag_1")
    assert confirmed_by(quick_cli, run)[0] == 4


@pytest.fixture
def resumed_and_replayed(quick_cli, cache, tmp_path):
    """Open a release's run with each command, resume it to its unbroken twin, and replay it again."""

    def resume(release):
        run = shutil.copytree(release / "run", tmp_path / "run")
        assert [quick_cli(name, run)[0] for name in ("audit", "replay", "report")] == [0, 0, 0]
        assert quick_cli("export", run, tmp_path / "model")[0] == 0
        status, out, err = quick_cli("run", release / "sevens.yaml", "max_steps=4", "resume=true", f"output_dir={run}")
        assert (status, "Resuming after step 2" in out) == (1, True), err
        assert_as_stored(run, release / "unbroken")
        return confirmed_by(quick_cli, run)

    return resume


@pytest.mark.slow
def test_the_third_releases_partial_rollouts_are_resumed_replayed_and_exported(resumed_and_replayed, earlier_draws):
    assert resumed_and_replayed(THIRD)[0] == 4


@pytest.mark.slow
def test_the_third_releases_partial_rollouts_go_on_by_the_sampling_rule(quick_cli, cache, tmp_path):
    run = shutil.copytree(THIRD / "run", tmp_path / "run")
    assert quick_cli("run", THIRD / "sevens.yaml", "max_steps=4", "resume=true", f"output_dir={run}")[0] == 1
    assert confirmed_by(quick_cli, run) == (4, "seeds and statistics")


def test_the_third_releases_package_passes_review(cli, tmp_path):
    shutil.unpack_archive(THIRD / "package.tar.gz", tmp_path, filter="data")
    status, out, _ = cli("review", tmp_path / "submission")
    assert status == 0, out
    assert References.read(THIRD / "rcp.json").rules_version == 3


@pytest.mark.slow
def test_the_fourth_releases_run_is_resumed_replayed_and_exported(resumed_and_replayed):
    assert resumed_and_replayed(FOURTH) == (4, "seeds")


@pytest.mark.slow
def test_the_fourth_releases_package_is_ranked_and_a_run_is_confirmed_by_its_weights(quick_cli, tmp_path):
    root = unpack(FOURTH / "package.tar.gz", tmp_path)
    reply = json.loads(quick_cli("score", root, "--json")[1])
    assert (reply["ranking"][0]["rank"], reply["scores"][0]["rcp_test"][:6]) == (1, "Passed"), reply
    status, out, _ = quick_cli("review", root / "results/cpu/puzzle/result_0.txt", "--replay", "--steps=2", "--json")
    passed = {test["test"] for test in json.loads(out.splitlines()[-1])["tests"] if test["status"] == "passed"}
    assert (status, {"weights", "replay"} <= passed) == (0, True), out


def test_an_unchanged_benchmark_keeps_its_references_and_its_table(tmp_path):
    shutil.unpack_archive(FOURTH / "package.tar.gz", tmp_path, filter="data")
    (runs,) = find_run_sets([tmp_path])
    earlier = score_runs(runs, None)
    for log in runs.logs:
        set_event(log.path, "rules_version", value=RULES_VERSION)
    (runs,) = find_run_sets([tmp_path])
    assert runs.logs[0].rules.is_current
    assert contest_key(replace(earlier, runs=runs)) == contest_key(earlier)
    assert shipped_references(runs.logs[0]) == References.read(FOURTH / "rcp.json")


@pytest.mark.parametrize("stored", sorted((FOURTH / "benchmarks").iterdir()), ids=lambda path: path.stem)
def test_the_fourth_rules_keep_their_benchmarks(stored):
    as_stored = definitions.build_config(definitions.read_layer(stored))
    on_record = definitions.shipped_benchmark(stored.stem, 4)
    assert [on_record.value(key) for key in RECIPE_KEYS] == [as_stored.value(key) for key in RECIPE_KEYS]


@pytest.mark.slow
@pytest.mark.parametrize(("made_under", "warns"), [(3, False), (2, True)])
def test_references_of_the_third_rules_serve_the_fourth_without_a_warning(cli, submission, tmp_path, made_under, warns):
    path = tmp_path / "rcp.json"
    assert cli("rcp", submission, "-o", path)[0] == 0
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rules_version": made_under}))
    out = cli("score", submission, "--rcp", path)[1]
    assert ("another recipe" in out, "were made under rules version" in out) == (False, warns), out


@pytest.mark.parametrize("release", [SECOND, THIRD, FOURTH], ids=lambda path: path.name)
def test_bench_does_an_earlier_releases_tokens(quick_cli, cache, tmp_path, release):
    work = ["model.name=example/miniature", "--steps=2", "system.engine=transformers", f"output_dir={tmp_path / 'b'}"]
    work += ["bench.median_tokens=null", "bench.spread=0.5", "bench.prompt_tokens=128", "bench.accuracy=0.5"]
    assert quick_cli("bench", "tiny", *work)[0] == 0
    ours, theirs = (json.loads((folder / "bench.json").read_text()) for folder in (tmp_path / "b", release))
    assert theirs.keys() <= ours.keys()
    for name in ("format_version", "generated_tokens", "trained_tokens"):
        assert ours[name] == theirs[name]
