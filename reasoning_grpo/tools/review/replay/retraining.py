"""What a rank does for `replay`: the loop of a run, with the records in the place of the engine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from reasoning_grpo.config.rounding import ROUNDING
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_learner
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import UnreadableRecord
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay.claims import Claims, Outcome
from reasoning_grpo.tools.review.replay.recorded import AnswerReader, Answers, FalseText, Segments
from reasoning_grpo.tools.review.replay.scoring import Scorer, Tally
from reasoning_grpo.tools.review.replay.verdicts import StepVerdict

NO_ANSWERS, NO_SEGMENTS = Answers([], Path(), []), Segments([], [], Path(), [])
T = TypeVar("T")


def retrain(rank: RankContext, claims: Claims) -> Outcome:
    return _Replay(rank, claims).outcome()


class _Replay:
    """Only the first rank reads and judges."""

    def __init__(self, rank: RankContext, claims: Claims) -> None:
        config, job, model_folder = rank.config, rank.job, rank.model_folder
        self._config, self._job = config, job
        self._precision = claims.precision if job.precision == "fp32" else job.precision
        self._verdicts = [StepVerdict(claim, ROUNDING[self._precision]) for claim in claims.steps]
        self._learner = start_learner(rank, guard=None)  # the scorer does its work, on every answer
        self._scorer = Scorer(rank, self._learner)
        vocabulary = model_shape(model_folder).config.vocab_size
        self._reader = AnswerReader(config, RunFolder(claims.run), Tokens(model_folder, config), vocabulary)
        self._tally = Tally(torch.zeros(()), torch.zeros(()))

    def outcome(self) -> Outcome:
        outcome = Outcome(precision=self._precision)
        for step, verdict in enumerate(self._verdicts, 1):
            self._score_segments_of(version=step - 1)
            answers = self._read(self._reader.rollouts, verdict, NO_ANSWERS)
            if answers.groups:
                verdict.judge_gap(self._config, answers)
            if self._holds(verdict):
                verdict.judge_gradient(self._learner.update(step, answers.groups)["grad_norm"], answers)
            if verdict.claim.is_evaluated and self._holds(verdict):
                self._judge_evaluation(verdict)
            outcome.steps.append({"step": step} | verdict.figures)
            if not self._holds(verdict):
                outcome.findings = verdict.findings
                break
            if self._job.is_main:
                figures = "  ".join(f"{name} {value:.2g}" for name, value in verdict.figures.items())
                print(f"step {step:3}/{len(self._verdicts)}  {figures}", flush=True)
        return outcome

    def _judge_evaluation(self, verdict: StepVerdict) -> None:
        if self._config.eval.samples:
            self._judge_draws(verdict, self._reader.sampled_evaluation, verdict.claim.has_seeded_draws)
            return
        answers = self._read(self._reader.evaluation, verdict, NO_ANSWERS)
        if shortfalls := self._scorer.shortfalls(answers.samples()):
            verdict.judge_evaluation(answers, shortfalls)

    def _score_segments_of(self, version: int) -> None:
        """All that the trainer's present weights generated. Records are read again each time, and none is kept."""
        is_seeded = self._verdicts[version].claim.has_seeded_draws  # the next step made them, whichever they are for
        for segments in self._config.rollout.schedule.rounds(version):
            for step, segment in segments.items():
                if step <= len(self._verdicts):
                    read = partial(self._reader.segments, segment=segment)
                    self._judge_draws(self._verdicts[step - 1], read, is_seeded)

    def _judge_draws(self, verdict: StepVerdict, read: Callable[[int], Segments], is_seeded: bool) -> None:
        answers = self._read(read, verdict, NO_SEGMENTS)
        draws = self._scorer.draws(answers.samples)
        if answers.samples:
            self._tally += draws.tally
            verdict.judge_segments(self._config, answers, draws, self._tally, is_seeded)

    def _read(self, read: Callable[[int], T], verdict: StepVerdict, nothing: T) -> T:
        try:
            return read(verdict.claim.step) if self._job.is_main else nothing
        except UnreadableRecord as error:
            rule = "text" if isinstance(error, FalseText) else "records"
            finding = Finding(rule, str(error), error.line, file=error.path, step=verdict.claim.step)
            if finding not in verdict.findings:
                verdict.findings.append(finding)
            return nothing

    def _holds(self, verdict: StepVerdict) -> bool:
        """The first rank's word, for all."""
        return not self._job.everyone.all_reduce_sum([len(verdict.findings) if self._job.is_main else 0])[0]
