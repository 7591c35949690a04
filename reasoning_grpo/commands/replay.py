"""`replay`: audit a run, train it again on its records, and say whether it happened."""

import json
from pathlib import Path
from typing import Any

from reasoning_grpo.tools.review.replay.run import Replayed, ReplayOptions, find_log, replay_log


def replay(path: Path, options: ReplayOptions, as_json: bool) -> int:
    if not (replayed := replay_log(find_log(path), options, to_stderr=as_json)):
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
