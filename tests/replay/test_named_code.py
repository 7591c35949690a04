"""The code that a reviewer names serves the runs that need it, and no name from a log is imported in its place."""

from dataclasses import replace

import pytest

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.review.replay.system import replay_config
from tests.processes import ROOT

NAMED = "examples.soft_gate:objective"


def replayed_objective(logged, overrides):
    log = read_log(ROOT / "rcp_logs/puzzle/gbs64/result_0.txt")
    events = [replace(event, value=logged) if event.key == "loss.objective" else event for event in log.events]
    return replay_config(replace(log, events=events), overrides).loss.objective


@pytest.mark.parametrize("logged", ["clip", "gspo", NAMED])
def test_one_named_objective_serves_a_round_of_several(logged):
    assert replayed_objective(logged, [f"loss.objective={NAMED}"]) == logged


@pytest.mark.parametrize("overrides", [[], [f"loss.objective={NAMED}"]])
def test_an_objective_that_the_reviewer_did_not_name_is_refused(overrides):
    with pytest.raises(BadInput) as refusal:
        replayed_objective("theirs:objective", overrides)
    assert refusal.value.key == "loss.objective"


def test_a_reviewer_cannot_replace_a_built_in_objective():
    with pytest.raises(BadInput, match="comes from the run's log"):
        replayed_objective("clip", ["loss.objective=gspo"])
