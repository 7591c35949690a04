"""How often the score's interval and the test for a tie are right, in submissions drawn from reference runs."""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from reasoning_grpo.runtime.output.log import Event, Log
from reasoning_grpo.tools.review.convergence import judge_convergence
from reasoning_grpo.tools.review.ranking import is_slower
from reasoning_grpo.tools.review.references import Point, References
from reasoning_grpo.tools.review.run_sets import RunSet, find_run_sets, olympic_mean
from reasoning_grpo.tools.review.score import Score


@dataclass(frozen=True)
class Run:
    samples: int
    minutes: float


def read_runs(folder: Path) -> list[Run]:
    logs = [log for runs in find_run_sets([folder]) for log in runs.logs]
    return [Run(int(log.curve()[-1].samples), (log.seconds or 0) / 60) for log in logs]


def score_of(runs: Sequence[Run], reference: list[int], slowdown: float = 1, recipe: float = 0) -> Score:
    """As `score` gives it for runs that pass the RCP test. Sets with another `recipe` need not learn alike."""
    logs = []
    for run in runs:
        events = [
            Event(1, 0, "run_format_version", 1, {}),
            Event(2, 0, "rollout.max_lag", recipe, {}),
            Event(3, 0, "run_start", None, {}),
            Event(4, 0, "eval_accuracy", 1, {"samples_count": run.samples}),
            Event(5, 60_000 * run.minutes * slowdown, "run_stop", None, {"status": "success"}),
        ]
        logs.append(Log(Path(), events, []))
    mean, minutes = olympic_mean(reference), slowdown * olympic_mean([run.minutes for run in runs])
    scale = max(1, mean / olympic_mean([run.samples for run in runs]))
    return Score(RunSet(logs, None), [], minutes, scale, reference_mean=mean, reference_samples=list(reference))


def simulate(known: Sequence[Run], timed: Sequence[Run], runs: int, submissions: int) -> dict[str, float]:
    """A run takes its samples from a known run, and its time for a sample from a timed one."""
    noise, reference = random.Random(runs), [run.samples for run in known]
    paces = [run.minutes / run.samples for run in timed]
    truth = fmean(paces) * max(fmean(reference), olympic_mean(reference))
    point = Point(global_batch_size=1, samples_to_converge=reference)
    references = References(format_version=1, benchmark="any", points=[point])

    drawn = [
        [Run(one, one * noise.choice(paces)) for one in noise.choices(reference, k=runs)] for _ in range(submissions)
    ]
    sets = [one for one in drawn if judge_convergence(references, 1, [run.samples for run in one], runs).passed]
    intervals = [score_of(one, reference).interval or (0, 0) for one in sets]

    def pairs(slowdown: float, recipe: float = 0) -> list[tuple[Score, Score]]:
        return [(score_of(one, reference, slowdown, recipe), score_of(two, reference)) for one, two in pairwise(sets)]

    def is_ranked_below(score: Score, rival: Score) -> bool:
        return (score.minutes or 0) > (rival.minutes or 0) and is_slower(score, rival)

    def told_apart(recipe: float) -> float:
        return fmean(is_ranked_below(one, two) or is_ranked_below(two, one) for one, two in pairs(1, recipe))

    return {
        "the RCP test fails": 1 - len(sets) / submissions,
        "the interval's reach": fmean((high / low) ** 0.5 - 1 for low, high in intervals),
        "the interval holds the true score": fmean(low <= truth <= high for low, high in intervals),
        "equal systems are told apart": told_apart(recipe=0),
        "equal systems are told apart, under other recipes": told_apart(recipe=1),
        "1.3 times slower is told apart": fmean(is_ranked_below(*pair) for pair in pairs(1.3)),
        "1.3 times slower is told apart, under other recipes": fmean(is_ranked_below(*pair) for pair in pairs(1.3, 1)),
        "10% faster scores better": fmean((one.minutes or 0) < (two.minutes or 0) for one, two in pairs(1 / 1.1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="?", type=Path, default=Path("rcp_logs/tiny/gbs32"), help="runs at one batch")
    parser.add_argument("--times", type=Path, help="other runs, which give the times for a sample")
    parser.add_argument("--submissions", type=int, default=2000)
    options = parser.parse_args()
    known, timed = read_runs(options.logs), read_runs(options.times or options.logs)
    results = [simulate(known, timed, runs, options.submissions) for runs in (3, 5, 10)]
    print(f"{'Runs':52}{3:8}{5:8}{10:8}")
    for name in results[0]:
        print(f"{name:52}", *(f"{result[name]:8.1%}" for result in results), sep="")


if __name__ == "__main__":
    main()
