"""No secret reaches a run's folder, a tracker or the console."""

import json
import os
import shlex
from itertools import pairwise
from urllib.parse import quote

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.config import load_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.config.secrets import redact, redacted_stream, secret_texts
from reasoning_grpo.output.log import read_log
from tests.config.test_engine_options import EXACT
from tests.processes import ROOT, command

KEY, SECRET = "system.engine_options", "hunter2-hunter2"


@pytest.mark.parametrize(
    "override",
    [
        f"{KEY}.api_key={SECRET}",
        f"{KEY}.hf_token={SECRET}",
        f"{KEY}.db.password={SECRET}",
        f"{KEY}.url=http://me:{SECRET}@127.0.0.1:1",
        f"{KEY}.url=http://127.0.0.1:1/?token={SECRET}",
        f'{KEY}.headers={{"Authorization": "Bearer {SECRET}"}}',
        f'{KEY}.arguments=["--api-key", "{SECRET}"]',
        f"data.train=https://me:{SECRET}@127.0.0.1:1/train.jsonl",
    ],
)
def test_a_secret_in_the_config_is_refused_by_its_key(cli, tmp_path, monkeypatch, override):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("run", "system.engine=vendor:Engine", override)
    assert (status, override.partition("=")[0] in err, "seems to hold a secret" in err) == (2, True, True), err
    assert (SECRET in out + err, list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize("variable", ["SERVER_KEY", "GITHUB_TOKEN_RO"])
def test_a_secret_that_the_shell_expanded_under_an_innocent_name_is_refused(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, SECRET)
    status, _, err = cli("run", f"{KEY}.greeting={SECRET}")
    assert (status, "env:VARIABLE" in err, SECRET in err) == (2, True, False), err


def test_innocent_options_and_every_shipped_config_pass():
    innocent = ["max_num_batched_tokens=4096", "eos_token=</s>", "url=http://127.0.0.1:8000/v1", "use_key=true"]
    config = load_config("tiny", ["system.engine=vendor:Engine", *(f"{KEY}.{option}" for option in innocent)])
    assert len(config.system.engine_options) == len(innocent)
    for benchmark in shipped("benchmarks"):
        for system in shipped("systems"):
            assert load_config(benchmark, [f"system={system}"]).benchmark == benchmark


def test_a_reference_to_a_variable_that_is_not_set_is_refused(cli, benchmark_file, tmp_path):
    status, _, err = cli("run", benchmark_file, f"{KEY}.api_key=env:NO_SUCH_NAME", f"output_dir={tmp_path / 'run'}")
    assert (status, "NO_SUCH_NAME is not set" in err, (tmp_path / "run").exists()) == (2, True, False), err


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_a_rank_gets_its_exact_options_and_no_output_holds_their_secrets(benchmark_file, tmp_path):
    run, password = tmp_path / "run", "correct-horse"
    variables = {"FIRST": SECRET, "SECOND": f"http://me:{password}@127.0.0.1:1"}
    options = [
        "api_key=env:FIRST",
        "url=env:SECOND",
        f"report_to={tmp_path / 'seen.json'}",
        f"exact={json.dumps(EXACT)}",
    ]
    settings = ["system.engine=tests.rollout.faulty_engines:Talkative", *(f"{KEY}.{option}" for option in options)]
    settings += ["system.trackers=tensorboard,wandb", "system.checkpoint_every=1", f"output_dir={run}"]
    process = command("run", benchmark_file, *settings, cwd=ROOT, env=os.environ | variables)

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["api_key"], seen["url"], seen["exact"]) == (SECRET, variables["SECOND"], EXACT)
    assert (process.returncode, "*** refused ***" in process.stderr) == (3, True), process.stderr
    assert read_log(run).value(KEY)["api_key"] == "env:FIRST"
    outputs = {path.name: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert {"console.txt", "traceback.txt", "config.yaml", "checkpoint.json", "report.html"} <= outputs.keys()
    outputs["terminal"] = (process.stdout + process.stderr).encode()
    assert [name for name, text in outputs.items() if SECRET.encode() in text or password.encode() in text] == []


@given(st.lists(st.integers(0, 60), max_size=8))
def test_a_secret_is_removed_however_the_output_is_cut(cuts):
    text = f"é {SECRET}, hunter2 and sécret{SECRET} hunt".encode()
    chunks = [text[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(text)])]
    assert b"".join(redacted_stream(chunks, [SECRET, "sécret"])).decode() == "é ***, hunter2 and ****** hunt"


@pytest.mark.parametrize("middle", ["\\", "\\n", "'", "\"'", "\t", "\n", "é", " &/"])
def test_a_secret_is_removed_in_its_escaped_forms(monkeypatch, middle):
    monkeypatch.setenv("FIRST", value := f"opensesame{middle}shibboleth")
    secrets = secret_texts(SystemConfig(engine="vendor:Engine", engine_options={"api_key": "env:FIRST"}))
    forms = [repr(value), ascii(value), repr(value.encode()), json.dumps(value), quote(value), repr(f'"{value}"')]
    forms += [repr(KeyError(repr(value))), json.dumps(repr(value)), value.partition("\n")[0]]
    forms += [yaml.safe_dump({"key": value}), yaml.safe_dump(f"{value}: '"), shlex.join(["serve", value])]
    for text in (redact(" ".join(forms), secrets), b"".join(redacted_stream(map(str.encode, forms), secrets)).decode()):
        assert ("opensesame" in text, "shibboleth" in text) == (False, False)
    assert redact("Nothing\\here.", secrets) == "Nothing\\here."
