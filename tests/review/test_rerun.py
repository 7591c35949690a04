"""Unpack a package, run one script, and get the same submission again."""

import os
import shutil
import subprocess
import sys

import pytest

from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.packages.manifest import check_manifest
from tests.processes import DEADLINE
from tests.review.conftest import STORED, pack, unpack
from tests.tampering import fill_in

SHORT = ["division=open", "max_steps=1", "data.eval_limit=16", "eval.target=0.01", "rollout.max_new_tokens=48"]
ENGINE = """
from reasoning_grpo.rollout.transformers.engine import TransformersEngine


class Engine(TransformersEngine):
    pass
"""


@pytest.mark.slow
def test_one_script_repeats_a_submission_with_its_own_engine(quick_cli, tmp_path, monkeypatch):
    (own := tmp_path / "own").mkdir()
    (own / "acme_rerun_engine.py").write_text(ENGINE)
    monkeypatch.syspath_prepend(own)
    settings = ["system.engine=acme_rerun_engine:Engine", "submission.org=$(touch run) `touch run`'\""]
    status, out, err = quick_cli("run", "puzzle", *SHORT, *settings, "--runs=1", f"output_dir={tmp_path / 'first'}")
    assert status == 0, out + err
    shutil.rmtree(own)
    root = unpack(pack(fill_in(tmp_path / "first")), tmp_path / "a reviewer's $folder")

    (decoy := tmp_path / "here/reasoning_grpo").mkdir(parents=True)
    (decoy / "__init__.py").write_text("raise SystemExit('This is not the source of the package.')")
    script = root / "benchmarks/puzzle/implementations/unnamed/run_and_time.sh"
    environment = os.environ | {"RERUN_PYTHON": sys.executable, "PYTHONPATH": str(decoy.parent)}
    process = subprocess.run([script], cwd=decoy.parent, env=environment, capture_output=True, timeout=DEADLINE)
    assert process.returncode == 0, process.stderr.decode()

    again = root.with_name(f"{root.name}.rerun") / "unnamed/puzzle/submission"
    first, second = (folder / "results/unnamed/puzzle/run_0" for folder in (root, again))
    for key in ("seed", "seed_draw", "source_sha256", "submission_org"):
        assert read_log(first).value(key) == read_log(second).value(key)
    for name in ("config.yaml", "rollouts/step_000001.jsonl"):
        assert (first / name).read_text() == (second / name).read_text()
    assert (check_manifest(root).findings, list(decoy.parent.iterdir())) == ([], [decoy])


def test_repeat_takes_only_a_submissions_log_and_no_other_seeds(cli):
    log = STORED / "release_2/submission/results/cpu/tiny/result_0.txt"
    for arguments, message in [
        (["--repeat", STORED / "release_2/run"], "no log of a submission"),
        (["--repeat", log, "--runs=3"], "Leave out --runs"),
        (["--repeat", log, "seed=1"], "seed=null"),
    ]:
        status, _, err = cli("run", "puzzle", *arguments)
        assert (status, message in err) == (2, True), err
