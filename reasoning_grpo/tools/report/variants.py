"""Compare variants of a run: say which is better, and whether that is more than noise."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from reasoning_grpo.output.log import Evaluation, Log, number
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.report.settings import as_overrides, differing_keys, setting
from reasoning_grpo.tools.review.run_sets import RUN, RunSet
from reasoning_grpo.tools.review.scoring.ranking import contest_key
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.review.scoring.uncertainty import CONFIDENCE, is_significantly_slower, t_margin


@dataclass(frozen=True)
class Variant:
    name: str  # of its folder
    keys: list[str]  # those in which the variants differ, with its values
    logs: list[Log]

    def at(self, samples: float) -> dict[str, Evaluation]:
        """Return each run's evaluation after so many samples, by seed."""
        points = ((log, point) for log in self.logs for point in log.curve() if point.samples == samples)
        return {printable(log.value("seed")): point for log, point in points}


@dataclass(frozen=True)
class Difference:
    """How far one variant's accuracy lies above another's."""

    mean: float
    margin: float | None  # half of the confidence interval; None if there are too few runs for one
    pairs: int  # of runs with the same seed; 0 if the runs are not paired

    @property
    def is_more_than_noise(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin

    def __str__(self) -> str:
        if self.margin is None:
            return f"{self.mean:+.3f}, with no interval, which takes two runs of each"
        method = f"over {self.pairs} paired seeds" if self.pairs else "with unpaired seeds"
        return (
            f"{self.mean:+.3f}, 95% interval {self.mean - self.margin:+.3f} to {self.mean + self.margin:+.3f}, {method}"
        )


@dataclass(frozen=True)
class Comparison:
    headline: str
    details: list[str]
    samples: float = 0  # at which the accuracies are compared
    table: Sequence[list[str]] = ()  # with its header first
    winner: str | None = None  # only if its lead is more than noise

    def describe(self, variants: Sequence[Variant]) -> str:
        keys = [f"{variant.name}: {' '.join(variant.keys)}" for variant in variants if variant.keys]
        table = ["", table_text(self.table, right_aligned=range(1, len(variants) + 1))] if self.table else []
        return "\n".join([self.headline, *self.details, *keys, *table])


def split_by_variant(sets: Sequence[RunSet], paths: Sequence[Path]) -> list[RunSet]:
    """Part loose runs that differ in a key, or that were given as different folders of several runs."""
    parted = []
    for runs in sets:
        keys = differing_keys(runs.logs) if runs.logs[0].is_ours and not runs.folder else []
        groups = defaultdict(list)
        for log in runs.logs:
            above = [] if runs.folder else [path for path in paths if path in log.path.parent.parents]
            groups[repr([above[:1], [setting(log, key) for key in keys]])].append(log)
        parted += [replace(runs, logs=logs) for logs in groups.values()]
    return parted


def variants_of(sets: Sequence[RunSet]) -> list[Variant]:
    keys = differing_keys([runs.logs[0] for runs in sets])
    return [
        Variant(name, as_overrides(runs.logs[0], keys), runs.logs)
        for name, runs in zip(_names(sets), sets, strict=True)
    ]


def _names(sets: Sequence[RunSet]) -> list[str]:
    """Name each set by the last part of its folder that tells it from the others."""
    folders = [Path(os.path.commonpath([log.path.absolute().parent for log in runs.logs])) for runs in sets]
    if len(set(folders)) < len(folders):  # their runs lie side by side
        folders = [runs.logs[0].path.absolute().parent for runs in sets]
    owners = [folder.parent if RUN.fullmatch(folder.name) else folder for folder in folders]
    choices = [[(runs.submission or owner).name for runs, owner in zip(sets, owners, strict=True)]]
    choices += [["/".join(folder.parts[-depth:]) for folder in folders] for depth in range(1, 6)]
    numbered = [f"{name} ({position})" for position, name in enumerate(choices[0], 1)]
    return list(map(printable, next((names for names in choices if len(set(names)) == len(names)), numbered)))


def compare_variants(variants: Sequence[Variant], scores: Sequence[Score]) -> Comparison | None:
    """Compare closed submissions by their scores, and any other runs of ours by their accuracy at equal samples."""
    logs = [log for variant in variants for log in variant.logs]
    if len(variants) < 2 or not all(log.is_ours for log in logs):
        return None
    if len(scores) == len(variants) and all(log.value("submission_division") == "closed" for log in logs):
        return _by_score(variants, scores)
    if len({repr(log.value("eval_data_sha256")) for log in logs if log.curve()}) > 1:
        return Comparison("These variants cannot be compared", ["They were evaluated on different problems."])
    evaluated = [{point.samples for point in log.curve()} for log in logs if log.curve()]
    samples = max(set.intersection(*evaluated), default=0) if evaluated else 0
    if not all(variant.at(samples) for variant in variants):
        advice = "No evaluation is common to all runs. Give them eval.target=null and the same number of samples."
        return Comparison("These variants cannot be compared", [advice])
    return _by_accuracy(variants, samples)


def _by_score(variants: Sequence[Variant], scores: Sequence[Score]) -> Comparison | None:
    if (
        not all(score.minutes and not score.unranked_because for score in scores)
        or len(set(map(contest_key, scores))) > 1
    ):
        return None
    (first, best), (second, rival), *_ = sorted(
        zip(variants, scores, strict=True), key=lambda pair: pair[1].minutes or 0
    )
    details = [f"{first.name} takes {best.minutes:.2f} minutes to the target, and {second.name} {rival.minutes:.2f}."]
    if is_significantly_slower(rival.run_minutes, best.run_minutes):
        return Comparison(f"{first.name} is faster than {second.name}, by more than noise", details, winner=first.name)
    return Comparison(f"No clear winner: {first.name} is faster than {second.name}, but within noise", details)


def _by_accuracy(variants: Sequence[Variant], samples: float) -> Comparison:
    points = {variant.name: variant.at(samples) for variant in variants}
    accuracies = {name: {seed: point.accuracy for seed, point in runs.items()} for name, runs in points.items()}
    best, *others = sorted(accuracies, key=lambda name: -fmean(accuracies[name].values()))
    # The best is picked afterwards, so any pair could have been the one that is tested (Bonferroni's correction).
    risk = (1 - CONFIDENCE) / math.comb(len(variants), 2)
    resolution = 1 / max(number(variants[0].logs[0].value("eval_samples")) or 1, 1)
    leads = {name: difference(accuracies[best], accuracies[name], risk, resolution) for name in others}
    details = [f"Accuracy after {samples:,.0f} samples, {best} − {name}: {lead}." for name, lead in leads.items()]
    if len(variants) > 2:
        details.append("The intervals are widened to hold for all pairs of variants at once.")
    if left_out := sum(len(variant.logs) - len(points[variant.name]) for variant in variants):
        details.append(f"Runs left out, because they have no evaluation or repeat a seed: {left_out}.")
    table = _table(variants, points)
    if close := [name for name, lead in leads.items() if not lead.is_more_than_noise]:
        lead = leads[close[0]]
        doubt = "one run cannot tell that from noise" if lead.margin is None else "that is within noise"
        standing = f"{best} leads {close[0]} by {lead.mean:.3f} in accuracy, but {doubt}"
        if math.isclose(lead.mean, 0, abs_tol=1e-9):
            standing = f"{best} and {close[0]} have the same mean accuracy"
        return Comparison(f"No clear winner: {standing}", details, samples, table)
    return Comparison(
        f"{best} is better than {' and '.join(others)}, by more than noise", details, samples, table, best
    )


def difference(first: dict[str, float], second: dict[str, float], risk: float, resolution: float) -> Difference:
    """Apply the paired t-test if both have the same seeds, and else Welch's. The accuracies are keyed by seed.

    Runs can agree exactly by chance, so a deviation counts as at least `resolution`, which is one problem.
    """
    mean = fmean(first.values()) - fmean(second.values())
    if min(len(first), len(second)) < 2:
        return Difference(mean, None, 0)
    is_paired = first.keys() == second.keys()
    groups = [[first[seed] - second[seed] for seed in first]] if is_paired else [[*first.values()], [*second.values()]]
    return Difference(mean, t_margin(groups, risk, resolution), len(first) if is_paired else 0)


def _table(variants: Sequence[Variant], points: dict[str, dict[str, Evaluation]]) -> list[list[str]]:
    columns = list(points.values())
    rows = [["Accuracy", *points]]
    initial = [[value for log in variant.logs if (value := log.initial_accuracy) is not None] for variant in variants]
    if all(initial):
        rows.append(["initial model", *(f"{fmean(values):.3f}" for values in initial)])
    for seed in dict.fromkeys(seed for runs in columns for seed in runs):
        rows.append([f"seed {seed}", *(f"{runs[seed].accuracy:.3f}" if seed in runs else "–" for runs in columns)])
    rows.append(["mean", *(f"{fmean(point.accuracy for point in runs.values()):.3f}" for runs in columns)])
    rows.append(["mean minutes", *(f"{fmean(point.minutes for point in runs.values()):.2f}" for runs in columns)])
    return rows
