import json

import pytest

from tests.replay.forgeries import hide_the_forger, plugged_in
from tests.tampering import failed_rules


@pytest.fixture
def make_run(quick_cli, benchmark_file, tmp_path):
    def make(*settings, steps=4, forger=None, hidden=True):
        if forger:
            settings = (*settings, plugged_in(forger))
        status, _, err = quick_cli(
            "run", benchmark_file, f"max_steps={steps}", f"output_dir={tmp_path / 'run'}", *settings
        )
        assert status in (0, 1), err
        if forger and hidden:
            hide_the_forger(tmp_path / "run")
        return tmp_path / "run"

    return make


@pytest.fixture
def replayed(quick_cli):
    """Replay a run, and return its JSON."""

    def replay(*arguments):
        status, out, err = quick_cli("replay", *arguments, "--json")
        assert status in (0, 1), err
        reply = json.loads(out.splitlines()[-1])  # in one process, the rank's lines come first
        assert reply["passed"] == (status == 0)
        return reply

    return replay


@pytest.fixture
def verdict(replayed):
    """Replay a run, and return the first false step and the rules that it breaks."""

    def replay(*arguments):
        reply = replayed(*arguments)
        return reply["first_false_step"], failed_rules(json.dumps(reply))

    return replay
