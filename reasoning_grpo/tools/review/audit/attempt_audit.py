"""Recompute the steps and evaluations of one attempt at a run from its records."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice, repeat
from statistics import fmean
from typing import Any

import numpy as np

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.data.order import ProblemOrder
from reasoning_grpo.data.prepared import Split, problem_id, problems_sha256
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import Event, Log, number
from reasoning_grpo.output.metrics import episode_metrics, length_metrics, ungraded_counts
from reasoning_grpo.output.rows import (
    EvalRow,
    GroupRow,
    MetricsRow,
    PreparedRow,
    UnreadableRecord,
    read_rows,
)
from reasoning_grpo.output.token_records import read_versions
from reasoning_grpo.records import Problem, Verdict
from reasoning_grpo.tools.display import with_progress
from reasoning_grpo.tools.findings import Finding, printable
from reasoning_grpo.tools.review.audit.agreement import metrics_findings
from reasoning_grpo.tools.review.audit.episode_audit import StoredCompletion
from reasoning_grpo.tools.review.audit.regrading import Regrader

MAX_STEPS = 10**7


def resumed_from(log: Log) -> int:
    return int(min(max(number(log.value("resumed_from_step")) or 0, 0), MAX_STEPS))


class AttemptAudit:
    def __init__(self, log: Log, folder: RunFolder, config: Config, regrader: Regrader, last_step: int | None) -> None:
        """Audit up to `last_step`, which for an earlier attempt is the step that the next one resumed from."""
        self._last_step = last_step
        self._log = log
        self._regrader = regrader
        self._config = config
        self._folder = folder

    def findings(self) -> Iterator[Finding]:
        log, config = self._log, self._config
        if not log.has_known_rules or log.value("verifier_version") != log.rules.grading_contract:
            message = "The run's grading contract is not that of its rules, or is newer than this release."
            yield Finding("verifier", message, log.line("verifier_version"))
            return
        yield from self._regrader.limits()
        train, held_out = self._problems("train"), self._problems("eval")
        if wrong := [*self._data("train", train), *self._data("eval", held_out)]:
            yield from wrong
            return
        is_complete = not log.broken_lines and all(map(log.first, ("run_stop", "eval_accuracy", "tracked_stats")))
        if self._last_step is None and not is_complete:
            yield Finding("format", "The log is truncated, or holds no step or no evaluation.")
        order = ProblemOrder(train, config.seed or 0, config.prompts_per_step)
        rows = list(read_rows(self._folder.metrics, MetricsRow))
        metrics = {row.step: (line, row) for line, row in rows}
        steps = resumed_from(log) + len(log.all("tracked_stats"))
        if len(metrics) != len(rows) or (self._last_step is None and log.ended_as_planned and len(rows) != steps):
            yield Finding("metrics", f"It has {len(rows)} lines for {steps} steps.", file=self._folder.metrics)
        events = sorted(
            chain(*map(self._events, ("tracked_stats", "eval_accuracy", "initial_accuracy"))), key=self._step
        )
        for event in with_progress(events, printable(f"Auditing {log.path.name}"), "step"):
            step = self._step(event)
            if event.key != "tracked_stats":
                found = self._evaluation(event, held_out)
            else:
                agreement = metrics_findings(log, event, *metrics.get(step, (None, None)))
                found = chain(self._training_step(event, step, order.problems(step)), agreement)
            yield from (replace(finding, step=step) for finding in found)

    def _events(self, key: str) -> list[Event]:
        return [event for event in self._log.all(key) if self._step(event) <= (self._last_step or math.inf)]

    def _problems(self, split: Split) -> list[Problem]:
        path, problems = self._folder.data.file(split), []
        for line, row in read_rows(path, PreparedRow):
            if row.id != problem_id(row.question):
                raise UnreadableRecord("This problem's id is not that of its question.", path, line)
            problems.append(Problem(row.id, row.question, row.answer, row.columns))
        return problems

    def _data(self, split: Split, problems: list[Problem]) -> Iterator[Finding]:
        logged = self._log.value(f"{split}_data_sha256"), self._log.value(f"{split}_samples")
        if not problems or (problems_sha256(problems), len(problems)) != logged:
            message = "These problems do not have the hash and the count that the log gives."
            yield Finding("data", message, file=self._folder.data.file(split))

    def _step(self, event: Event) -> int:
        step, samples = event.metadata.get("step"), event.metadata.get("samples_count")
        is_complete = event.key != "tracked_stats" or isinstance(event.value, dict)
        is_in_range = isinstance(step, int) and (step == 0 if event.key == "initial_accuracy" else step >= 1)
        if (
            type(step) is not int
            or not is_in_range
            or samples != step * self._config.samples_per_step
            or not is_complete
        ):
            raise UnreadableRecord(
                "This event names no step, or one that contradicts its samples_count.", self._log.path, event.line
            )
        return step

    def _evaluation(self, event: Event, problems: list[Problem]) -> Iterator[Finding]:
        step = self._step(event)
        path = self._folder.evaluation(step)
        rows = list(read_rows(path, EvalRow))
        samples = self._config.eval.samples or 1
        given, expected = Counter(row.problem for _, row in rows), Counter(map(_recorded, problems * samples))
        if given != expected:
            missing, extra = (expected - given).total(), (given - expected).total()
            yield Finding("coverage", f"{missing} problems are missing; {extra} are repeated or unknown.", file=path)
        with_columns = {_recorded(problem): problem for problem in problems}
        stored = [
            StoredCompletion(
                with_columns.get(row.problem, row.problem),
                row.completion,
                row.verdict,
                float(row.correct) if row.reward is None else row.reward,
                row.turns or [],
            )
            for _, row in rows
        ]
        for (line, row), finding in zip(rows, self._regrader.findings(stored), strict=True):
            if row.correct != (row.verdict is Verdict.CORRECT):
                finding = Finding("grading", f"Its verdict is {row.verdict}, which contradicts `correct`.")
            if finding:
                yield replace(finding, line=line, file=path)
            if row.weights_version != step:
                yield Finding("weights", f"It comes from version {row.weights_version}, not {step}.", line, file=path)
        accuracy = sum(row.verdict is Verdict.CORRECT for _, row in rows) / (len(problems) * samples)
        if event.value != accuracy:
            yield Finding(
                "accuracy", f"eval_accuracy is {event.value!r}; the completions give {accuracy!r}.", event.line
            )
        counts = ungraded_counts(row.verdict for _, row in rows)
        yield from _differences(event.metadata, counts, event.line)
        repeated = {f"eval_{name}": value for name, value in (counts | {"accuracy": accuracy}).items()}
        for stats in self._log.all("tracked_stats"):
            if stats.metadata.get("step") == step:
                yield from _differences(stats.value, repeated, stats.line)

    def _training_step(self, event: Event, step: int, problems: list[Problem]) -> Iterator[Finding]:
        path = self._folder.rollouts(step)
        rows = list(read_rows(path, GroupRow))
        groups = [row for _, row in rows]
        if [(group.draw, group.problem) for group in groups] != list(enumerate(map(_recorded, problems))):
            yield Finding("order", f"These are not the problems that the seed gives step {step}.", file=path)
            return
        version = self._config.rollout.schedule.version(step)
        if self._config.rollout.segments > 1:
            yield from self._token_versions(step, [length for group in groups for length in group.transcript_lengths])
        stored = [
            StoredCompletion(problem, *completion)
            for problem, group in zip(problems, groups, strict=True)
            for completion in zip(group.completions, group.verdicts, group.rewards, group.episodes, strict=True)
        ]
        graded = iter(self._regrader.findings(stored))
        for line, group in rows:
            regraded = filter(None, dict.fromkeys(islice(graded, len(group.verdicts))))
            yield from (replace(finding, line=line, file=path) for finding in regraded)
            for rule, message in self._group(group, version):
                yield Finding(rule, message, line, file=path)

        rewards = [reward for group in groups for reward in group.rewards]
        in_loss = self._in_loss(groups)
        recomputed = {
            "reward": sum(rewards) / len(rewards),
            "candidates": len(rewards),
            "groups_kept": sum(bool(group.chosen) for group in groups),
            "groups_dropped": sum(not group.chosen for group in groups),
            "groups_rescued": sum(group.rescued for group in groups),
            "loss_tokens": sum(length for length, _ in in_loss),
        }
        lengths = [length for group in groups for length in group.lengths]
        trained = [length for length, advantage in in_loss if advantage or not self._config.skips_zero_advantage]
        recomputed |= ungraded_counts(verdict for group in groups for verdict in group.verdicts)
        recomputed["completion_length"] = fmean(lengths)
        recomputed["skipped_samples"] = len(in_loss) - len(trained)
        recomputed["trained_tokens"] = sum(trained)
        if not self._config.rollout.max_lag:  # under off-policy lag, a step generates for later steps
            recomputed["generated_tokens"] = sum(lengths)
        recomputed |= length_metrics(lengths)
        required = {name: value for name, value in recomputed.items() if name in self._log.rules.metrics}
        required |= episode_metrics([turns for group in groups for turns in group.episodes])
        if self._config.loss.mask_truncated:
            selected = sum(len(group.chosen) for group in groups)
            required["truncation_mask_fraction"] = (selected - len(in_loss)) / max(selected, 1)
        yield from _differences(event.value, required, event.line)

    def _token_versions(self, step: int, lengths: list[int]) -> Iterator[Finding]:
        rollout, path = self._config.rollout, self._folder.rollout_tokens(step)
        if max(lengths) > rollout.max_new_tokens:  # _group reports that
            return
        schedule = rollout.schedule
        versions, counts = np.array([segment for length in lengths for segment in schedule.versions(step, length)]).T
        try:
            if not np.array_equal(read_versions(path), versions.repeat(counts)):
                message = "These tokens are not of the versions that rollout.max_lag and rollout.segments give them."
                yield Finding("weights", message, file=path)
        except UnreadableRecord as error:
            yield Finding("records", str(error), file=path)

    def _in_loss(self, groups: list[GroupRow]) -> list[tuple[int, float]]:
        """Return the length and the advantage of each selected sample that the truncation mask leaves."""
        return [
            (group.lengths[index], advantage)
            for group in groups
            for index, advantage in zip(group.chosen, chain(group.advantages, repeat(0.0)), strict=False)
            if not (self._config.loss.mask_truncated and group.verdicts[index] is Verdict.TRUNCATED)
        ]

    def _group(self, group: GroupRow, version: int) -> Iterator[tuple[str, str]]:
        selection, loss, longest = self._config.selection, self._config.loss, self._config.rollout.max_new_tokens
        if group.weights_version != version:
            yield "weights", f"It comes from version {group.weights_version}, not {version}."
        verdicts = group.verdicts
        lengths = zip(group.transcript_lengths, verdicts, strict=True)
        if any(length > longest or (verdict is Verdict.TRUNCATED and length < longest) for length, verdict in lengths):
            yield "length", f"A completion is longer than {longest} tokens, or was truncated before that."

        def choose(count: int, strategy: Any = selection.strategy) -> list[int] | None:
            return select_candidates(group.rewards[:count], selection.group_size, strategy, selection.bounds)

        at_a_time = selection.candidates_at_a_time
        counts = range(at_a_time, min(selection.candidates, len(verdicts) + 1), at_a_time)
        needed = next((count for count in counts if choose(count)), selection.candidates)
        if len(verdicts) != needed:
            yield "selection", f"It has {len(verdicts)} candidates, where selection asks for {needed}."
            return
        chosen = choose(needed) or []
        if (group.chosen, group.rescued) != (chosen, bool(chosen) and choose(needed, "first") is None):
            yield "selection", f"Selection chooses {chosen}, or disagrees on whether the group was rescued."
            return
        rewards = [group.rewards[index] for index in chosen]
        advantages = group_advantages(rewards, loss.baseline, loss.normalize) if chosen else []
        if len(advantages) != len(group.advantages) or not all(map(math.isclose, advantages, group.advantages)):
            yield "advantage", f"The advantages should be {advantages}."


def _differences(logged: dict[str, Any], recomputed: Mapping[str, float], line: int) -> Iterator[Finding]:
    for name, value in recomputed.items():
        if logged.get(name) != value:
            yield Finding("metrics", f"{name} is {logged.get(name)!r}; the records give {value!r}.", line)


def _recorded(problem: Problem) -> Problem:
    """Return a problem as records store it, without its extra columns."""
    return replace(problem, columns={})
