"""`replay`: audit a run, train it again on its records, and say whether it happened."""

import json
from pathlib import Path
from typing import Any

from reasoning_grpo.errors import BadInput
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.replay.replaying import Replayed, ReplayOptions, replay_log
from reasoning_grpo.tools.review.run_sets import find_run_sets


def replay(path: Path, options: ReplayOptions, as_json: bool) -> int:
    if not (replayed := replay_log(_only_log(path), options, to_stderr=as_json)):
        return 0
    if as_json:
        print(json.dumps(_as_json(replayed)))
    else:
        print(_headline(replayed), *replayed.result.lines(), sep="\n  ")
        print(f"To repeat the same random choices, add --seed {replayed.seed}.")
    return 0 if replayed.result.passed else 1


def _headline(replayed: Replayed) -> str:
    outcome = replayed.outcome
    if not replayed.result.passed:
        step = replayed.first_false_step
        return f"Replay: FAILED. Step {step} is the first that is false." if step else "Replay: FAILED."
    verdict = "CONFIRMED," if _is_confirmed(replayed) else "UNDECIDED. It confirmed"
    headline = f"Replay: {verdict} {replayed.summary}. The draws were tested by {outcome.evidence}."
    if accuracy := outcome.accuracy:
        headline += f"\nAccuracy: {accuracy.measured:.3f} measured, {accuracy.logged:.3f} logged."
    return headline


def _is_confirmed(replayed: Replayed) -> bool:
    accuracy = replayed.outcome.accuracy
    return replayed.result.passed and not replayed.undecided_steps and (not accuracy or accuracy.is_confirmed)


def _as_json(replayed: Replayed) -> dict[str, Any]:
    outcome = replayed.outcome
    return replayed.result.as_json() | {
        "confirmed": _is_confirmed(replayed),
        "first_false_step": replayed.first_false_step,
        "confirmed_steps": replayed.confirmed_steps,
        "undecided_steps": replayed.undecided_steps,
        "first_step": replayed.first_step,
        "evidence": outcome.evidence,
        "run_steps": replayed.run_steps,
        "accuracy": outcome.accuracy and outcome.accuracy.model_dump(),
        "regenerated": outcome.regenerated,
        "seed": replayed.seed,
        "steps": outcome.steps,
    }


def _only_log(path: Path) -> Log:
    logs = [log for runs in find_run_sets([path]) for log in runs.logs]
    if len(logs) > 1:
        raise BadInput(f"{path} holds {len(logs)} runs. Give one at a time, such as {printable(logs[0].path)}.")
    if not logs[0].is_ours:
        raise BadInput(f"{path} is not a run of this benchmark. Give a run's folder.")
    return logs[0]
