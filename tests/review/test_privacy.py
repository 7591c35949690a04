"""No secret of an earlier release's run, and no home folder, leaves the submitter's machine."""

import gzip
import json
import shutil
import tarfile

import pytest

from reasoning_grpo.config import definitions
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.packages.archive import files_to_package
from tests.review.conftest import RESULTS, STORED, unpack
from tests.tampering import declare, set_event

SECRET = "correct-horse-battery"
OPTIONS = "system.engine_options"


def declare_in_every_run(root, key, value):
    for run in (root / RESULTS).glob("run_*"):
        declare(run, key, value)


@pytest.fixture
def refusal(cli, tmp_path):
    """Return a function that has `package` refuse a submission, and returns the message."""

    def package(root):
        status, out, err = cli("package", root, "-o", tmp_path / "refused.tar.gz")
        assert (status, SECRET in out + err, list(tmp_path.glob("*refused*"))) == (2, False, []), out + err
        return err

    return package


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        (OPTIONS, {"api_key": SECRET}, f"{OPTIONS}.api_key"),
        (OPTIONS, {"headers": {"Authorization": f"Basic {SECRET}"}}, f"{OPTIONS}.headers.Authorization"),
        (OPTIONS, {"url": f"http://me:{SECRET}@localhost/v1"}, f"{OPTIONS}.url"),
        (OPTIONS, {"url": f"http://localhost/v1?token={SECRET}"}, f"{OPTIONS}.url"),
        ("data.train", f"https://me:{SECRET}@localhost/train.jsonl", "data.train"),
    ],
)
def test_a_recorded_secret_is_refused_by_its_key(stored, refusal, key, value, named):
    root = stored("release 2")
    log, config = root / RESULTS / "result_1.txt", root / RESULTS / "run_1/config.yaml"
    clean_log = log.read_bytes()
    declare(config.parent, key, value)
    assert f"result_1.txt seems to hold a secret in {named}." in refusal(root)
    for copy in (log, config.with_name("result.txt")):
        copy.write_bytes(clean_log)
    assert f"config.yaml seems to hold a secret in {named}." in refusal(root)


def test_so_is_one_in_the_truncated_log_of_an_interrupted_attempt(stored, refusal):
    root = stored("release 2")
    attempt = root / RESULTS / "interrupted/run_0_attempt_1/result.txt"
    attempt.parent.mkdir(parents=True)
    attempt.write_text(f':::MLLOG {{"key": "{OPTIONS}", "value": {{"api_key": "{SECRET}"')
    assert "run_0_attempt_1/result.txt seems to hold a secret in line 1" in refusal(root)


@pytest.mark.parametrize(
    "variable",
    [
        "OPENAI_KEY",
        "SERVER_KEY",
        "PGPASSWORD",
        "AUTHTOKEN",
        "HF_TOKEN",
        "MYSQL_PWD",
        "AWS_SECRET_ACCESS_KEY",
        "GITHUB_TOKEN_RO",
        "API_KEY_2",
    ],
)
def test_the_value_of_a_secret_variable_is_refused_in_any_file(stored, refusal, monkeypatch, variable):
    root = stored("release 2")
    monkeypatch.setenv(variable, SECRET)
    (root / RESULTS / "run_2/metrics.jsonl").write_text(SECRET)
    assert f"metrics.jsonl holds the value of {variable}" in refusal(root)


@pytest.mark.slow
def test_innocent_options_and_variables_are_packaged(cli, stored, tmp_path, monkeypatch):
    root = stored("release 2")
    monkeypatch.setenv("OPENAI_KEY", SECRET)
    monkeypatch.setenv("TOKENIZERS_NOTE", "transformers")
    options = {"api_key": "env:OPENAI_KEY", "url": "http://localhost:8000/v1", "max_num_batched_tokens": 4096}
    declare_in_every_run(root, OPTIONS, options)
    status, out, err = cli("package", root, "-o", tmp_path / "a.tar.gz")
    assert status == 0, out + err


@pytest.mark.slow
def test_no_finding_report_or_rcp_file_repeats_a_secret(cli, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.tools.report.page.render_all", lambda *_: [])
    root, page, rcp = stored("release 2"), tmp_path / "page.html", tmp_path / "rcp.json"
    declare_in_every_run(root, OPTIONS, {"api_key": SECRET, "port": 8000})
    assert cli("rcp", root, "-o", rcp)[0] == 0
    assert json.loads(rcp.read_text())["points"][0]["config"][OPTIONS] == {"api_key": "***", "port": 8000}
    assert cli("score", root, "--rcp", rcp)[0] == 0

    # Each of these makes a finding that would quote the value.
    results = root / RESULTS
    set_event(results / "result_0.txt", OPTIONS, value={"api_key": f"{SECRET}-2"})
    declare(results / "run_1", "model.name", f"https://me:{SECRET}@localhost/model")
    declare(results / "run_2", OPTIONS, {"dtype": "float16", "hf_token": [SECRET], "password": {"of": SECRET}})
    outputs = [cli(command, root, "--json")[1] for command in ("review", "check", "audit", "score")]
    assert cli("report", root, "-o", page)[0] == 0
    for text in [*outputs, page.read_text(), rcp.read_text(), rcp.with_suffix(".html").read_text()]:
        assert SECRET not in text
    assert ("***" in outputs[0], "seems to hold a secret" in outputs[0], "***" in page.read_text()) == (True,) * 3


def test_no_comparison_of_bench_results_repeats_a_secret(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_grpo.tools.report.slide.render_all", lambda *_: [])
    result = json.loads((STORED / "release_3/bench.json").read_text())
    result["config"][OPTIONS] = {"api_key": SECRET}
    (tmp_path / "old.json").write_text(json.dumps(result))
    out = cli("report", STORED / "release_3/bench.json", tmp_path / "old.json", "-o", tmp_path / "page.html")[1]
    for text in (out, (tmp_path / "page.html").read_text(), (tmp_path / "page.csv").read_text()):
        assert ("api_key" in text, SECRET in text) == (True, False)


@pytest.mark.slow
def test_an_archive_reveals_no_home_folder_and_still_passes(cli, review, stored, tmp_path, monkeypatch):
    root, archive = stored("release 2"), tmp_path / "a.tar.gz"
    monkeypatch.setenv("HOME", "/srv/people/alice")
    declare_in_every_run(root, "data.train", "/srv/people/alice/train.jsonl")
    declare_in_every_run(root, OPTIONS, {"download_dir": "/home/alice/hub"})
    for run in (root / RESULTS).glob("run_*"):
        set_event(run / "result.txt", "config_filename", file="/Users/alice/code/events.py")
        (run / "versions.json").write_text(json.dumps({"command": "run\n/home/alice/my.yaml"}))
        with (run / "config.yaml").open("a") as config:
            config.write("# copied from /home/alice/old\n")
    with (root / RESULTS / "result_0.txt").open("a") as log:
        log.write("warning in /home/alice/venv/site.py\n")
    description = root / "systems/cpu.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"sw_notes": "built in /home/alice"}))

    assert cli("package", root, "-o", archive)[0] == 0
    assert b"alice" not in gzip.decompress(archive.read_bytes())
    with tarfile.open(archive) as opened:
        assert {(member.uid, member.gid, member.uname, member.gname) for member in opened} == {(0, 0, "", "")}
    unpacked = unpack(archive, tmp_path / "reviewer")
    assert read_log(unpacked / RESULTS / "result_0.txt").value("data.train") == "~/train.jsonl"
    rows = review(unpacked)
    assert (rows["failed"], "manifest" in rows["passed"]) == ({}, True)


@pytest.mark.slow
def test_a_closed_benchmark_whose_model_lies_in_a_home_folder_still_passes(cli, review, stored, tmp_path, monkeypatch):
    configs = shutil.copytree(definitions.CONFIGS, tmp_path / "configs")
    monkeypatch.setattr(definitions, "CONFIGS", configs)
    for path in configs.glob("earlier_rules/2/tiny.*"):
        path.write_text(path.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "/home/alice/model"))
    root = stored("release 2")
    declare_in_every_run(root, "model.name", "/home/alice/model")
    assert cli("package", root, "-o", tmp_path / "a.tar.gz")[0] == 0
    unpacked = unpack(tmp_path / "a.tar.gz", tmp_path / "reviewer")
    assert read_log(unpacked / RESULTS / "result_0.txt").value("model.name") == "~/model"
    rows = review(unpacked)
    assert (rows["failed"], "RCP test" in rows["passed"]) == ({}, True)


@pytest.mark.parametrize(
    "name",
    [
        "README",
        "benchmarks/tiny/job.sbatch",
        "benchmarks/tiny/Dockerfile",
        "benchmarks/tiny/implementations/cpu/src/engine.py",
        f"{RESULTS}/README.rst",
        f"{RESULTS}/result_0.txt",
        f"{RESULTS}/run_0/config.yaml",
        f"{RESULTS}/run_0/versions.json",
        "systems/cpu.json",
    ],
)
def test_every_kind_of_file_is_searched(stored, refusal, name):
    path = stored("release 2") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"# export WANDB_API_KEY={SECRET}\n")
    assert f"{name} seems to hold a secret in line {len(path.read_text().splitlines())}." in refusal(
        path.parents[name.count("/")]
    )


@pytest.mark.slow
def test_a_line_can_be_declared_no_secret(cli, stored, refusal, tmp_path):
    root = stored("release 2")
    (root / "README").write_text(f"password: {SECRET}  # pragma: allowlist secret\npassword: {SECRET}\n")
    assert f"--no-secret {root}/README:2" in refusal(root)
    assert cli("package", root, "-o", tmp_path / "a.tar.gz", "--no-secret", root / "README")[0] == 2
    assert cli("package", root, "-o", tmp_path / "a.tar.gz", "--no-secret", f"{root}/README:2")[0] == 0


def test_problems_completions_and_prompts_may_say_anything(stored):
    root, text = stored("release 2"), f"The password: {SECRET}"
    declare_in_every_run(root, "prompt.system", text)
    for pattern in ("run_0/rollouts/*", "run_0/evals/*", "run_0/data/*"):
        for path in (root / RESULTS).glob(pattern):
            path.write_text(json.dumps({"completion": text}))
    assert root / RESULTS / "run_0/data/train.jsonl" in files_to_package(root).files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_ships_as_it_is_may_hold_no_variable_or_home_folder(stored, refusal, monkeypatch, encoding):
    root = stored("release 2")
    monkeypatch.setenv("HOME", "/srv/alice")
    monkeypatch.setenv("SERVER_KEY", SECRET)
    for text, message in ((f"Say {SECRET}.", "the value of SERVER_KEY"), ("See /srv/alice/x.", "home folder")):
        (root / "README").write_text(text, encoding=encoding)
        assert message in refusal(root)
    (root / "README").write_text("Set SERVER_KEY, and see /srv/alice-public.", encoding=encoding)
    assert root / "README" in files_to_package(root).files
