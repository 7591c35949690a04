"""What an earlier release stored opens whole, and is judged by the rules that it ran under."""

import json
import os
import shutil

import pytest

from reasoning_grpo.compliance.references import References, shipped_references
from reasoning_grpo.config import load_config, loading
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.config.yaml_values import read_yaml_values
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.records import Verdict
from reasoning_grpo.runs.folder import FORMAT_VERSION
from reasoning_grpo.runs.log import read_log
from reasoning_grpo.verifier import CONTRACT_VERSION
from reasoning_grpo.verifier.grading import Verifier
from tests import plain
from tests.miniature import read_rows
from tests.processes import ROOT, command
from tests.tampering import set_event

STORED = ROOT / "tests/stored/release_1"
REFERENCES = STORED / "rcp_logs/gbs32"


def rules_of(out):
    return {(one["rule"], one["severity"]) for result in json.loads(out)["results"] for one in result["findings"]}


def test_every_new_key_says_which_rules_brought_it():
    assert {name for name, key in KEYS.items() if key.since == 1} == read_yaml_values(STORED / "run/config.yaml").keys()
    assert (RULES[RULES_VERSION].grading_contract, RULES[RULES_VERSION].run_format) == (
        CONTRACT_VERSION,
        FORMAT_VERSION,
    )


def test_configs_data_and_references_open():
    assert load_config(str(STORED / "run/config.yaml")).rollout.max_lag == 1
    assert load_config("tiny", [f"system={STORED / 'system.yaml'}"]).system.ranks == 8
    PreparedData(STORED / "run/data").require_intact()
    assert References.read(STORED / "rcp.json").rules_version == 1


def test_an_earlier_run_is_checked_audited_and_drawn(cli, tmp_path):
    findings = rules_of(cli("check", STORED / "run", "--json")[1])
    assert ("earlier-rules", "warning") in findings
    assert {rule for rule, severity in findings if severity == "error"} == {"missed"}
    status, out, _ = cli("audit", STORED / "run", "--json")
    assert (status, rules_of(out)) == (0, {("earlier-rules", "warning")})
    assert cli("report", STORED / "run", "-o", tmp_path / "page.html")[0] == 0
    assert "under rules version 1" in (tmp_path / "page.html").read_text()


def test_a_verdict_that_the_new_contract_changes_only_warns(cli, finished_run, monkeypatch):
    monkeypatch.setattr(Verifier, "grade", lambda self, cases, extraction: [Verdict.WRONG] * len(cases))
    status, out, _ = cli("audit", STORED / "run", "--json")
    assert (status, ("grading", "warning") in rules_of(out)) == (0, True)
    assert ("grading", "error") in rules_of(cli("audit", finished_run[0], "--json")[1])


def test_a_later_change_of_the_benchmark_or_its_references_spares_earlier_runs(cli, tmp_path, monkeypatch):
    configs = shutil.copytree(loading.CONFIGS, tmp_path / "configs")
    tiny, current = configs / "benchmarks/tiny.yaml", configs / "rcps/tiny.json"
    tiny.write_text(tiny.read_text().replace("target: 0.6", "target: 0.7"))
    monkeypatch.setattr(loading, "CONFIGS", configs)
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
    fields = json.loads((submission.parents[2] / "systems/unnamed.json").read_text())
    (tmp_path / "earlier/systems").mkdir()
    (tmp_path / "earlier/systems/cpu.json").write_text(json.dumps(fields | {"submitter": "Acme"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "CONFIGS", ROOT / "configs")
        status, out, _ = cli("score", results)
    assert (status, "RCP test: Passed" in out) == (0, True), out


def test_runs_under_different_rules_are_never_scored_together(cli, submission, tmp_path):
    for number, log in enumerate([submission / "result_0.txt", submission / "result_1.txt", STORED / "run/result.txt"]):
        shutil.copy(log, tmp_path / f"result_{number}.txt")
    status, out, _ = cli("score", tmp_path)
    assert (status, "rules_version is None, but 2" in out) == (1, True)


@pytest.mark.parametrize(
    ("edit", "rule"), [(lambda line: "", "config"), (lambda line: line.replace('"value": 2', '"value": 3'), "format")]
)
def test_a_log_cannot_choose_its_rules(cli, submission, edit, rule):
    log = submission / "result_0.txt"
    log.write_text(
        "".join(edit(line) if '"rules_version"' in line else line for line in log.read_text().splitlines(True))
    )
    assert (rule, "error") in rules_of(cli("check", log, "--json")[1])
    assert ("verifier", "error") in rules_of(cli("audit", log, "--json")[1])


def test_its_checkpoint_and_engine_go_on_under_expert_parallelism(tmp_path):
    cache, run = tmp_path / "hub/models--example--miniature", shutil.copytree(STORED / "run", tmp_path / "run")
    shutil.copytree(STORED / "model", cache / "snapshots" / ("0" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("0" * 40)
    options = {"cwd": STORED, "env": os.environ | {"HF_HUB_CACHE": str(cache.parent)}}
    assert command("export", run, tmp_path / "model", **options).returncode == 0
    assert plain.load(tmp_path / "model").config.model_type == "qwen3_moe"

    settings = ["max_steps=4", "system.ranks=2", "system.expert_ranks=2", "resume=true", f"output_dir={run}"]
    process = command("run", "sevens.yaml", *settings, **options)
    assert (process.returncode, "Resuming after step 2" in process.stdout) == (1, True), process.stderr
    assert read_log(run).value("expert_parallelism") == 2
    for path in (STORED / "unbroken").iterdir():
        assert read_rows(run / "rollouts" / path.name) == read_rows(path)
