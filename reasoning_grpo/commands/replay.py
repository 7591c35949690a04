"""`replay`: audit a run, train it again on its records, and say whether it happened."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reasoning_grpo.tools.review.replay.run import Extent, Replayed, find_log, replay_log


def replay(path: Path, overrides: Sequence[str], extent: Extent, as_json: bool) -> int:
    if not (replayed := replay_log(find_log(path), overrides, extent, to_stderr=as_json)):
        return 0
    if as_json:
        print(json.dumps(_as_json(replayed)))
    else:
        print(_headline(replayed), *replayed.result.lines(), sep="\n  ")
    return 0 if replayed.result.passed else 1


def _headline(replayed: Replayed) -> str:
    if replayed.result.passed:
        return f"Replay: CONFIRMED, {replayed.summary}. The draws were tested by {replayed.outcome.evidence}."
    if replayed.first_false_step:
        return f"Replay: FAILED. Step {replayed.first_false_step} is the first that is false."
    return "Replay: FAILED."


def _as_json(replayed: Replayed) -> dict[str, Any]:
    return replayed.result.as_json() | {
        "confirmed": replayed.result.passed,
        "first_false_step": replayed.first_false_step,
        "confirmed_steps": replayed.confirmed_steps,
        "undecided_steps": replayed.undecided_steps,
        "first_step": replayed.first_step,
        "evidence": replayed.outcome.evidence,
        "run_steps": replayed.run_steps,
        "precision": replayed.outcome.precision,
        "limits": asdict(replayed.outcome.limits),
        "steps": replayed.outcome.steps,
    }
