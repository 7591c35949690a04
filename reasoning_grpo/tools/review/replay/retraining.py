"""The ranks' part of `replay`: the loop of a run, with the records in the place of the engine."""

from collections.abc import Callable
from functools import partial

import torch

from reasoning_grpo.config.rounding import ROUNDING, lowest_rounding
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_learner
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import UnreadableRecord
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay.claims import Claims, Outcome
from reasoning_grpo.tools.review.replay.recorded import FalseText, Recorded, RecordReader
from reasoning_grpo.tools.review.replay.scoring import Scorer, Tally
from reasoning_grpo.tools.review.replay.verdicts import StepVerdict


def retrain(rank: RankContext, claims: Claims) -> Outcome:
    return _Replay(rank, claims).run()


class _Replay:
    """Every rank trains and scores. Only rank 0 reads the records and checks the results."""

    def __init__(self, rank: RankContext, claims: Claims) -> None:
        config, job, model_folder = rank.config, rank.job, rank.model_folder
        self._config, self._job = config, job
        precisions = [*claims.precisions, job.precision]
        self._precision = lowest_rounding(precisions)
        self._limits = ROUNDING[self._precision]
        if claims.widens_mismatch:
            self._limits = self._limits.widened(bool(model_shape(model_folder).experts), precisions)
        self._verdicts = [StepVerdict(config, claim, self._limits) for claim in claims.steps]
        self._learner = start_learner(rank, guard=None)  # the scorer compares the log-probs of every completion
        self._scorer = Scorer(rank, self._learner)
        vocabulary = model_shape(model_folder).config.vocab_size
        self._reader = RecordReader(config, RunFolder(claims.run), Tokens(model_folder, config), vocabulary)
        self._tally = Tally(torch.zeros(()), torch.zeros(()))

    def run(self) -> Outcome:
        outcome = Outcome(precision=self._precision, limits=self._limits)
        for step, verdict in enumerate(self._verdicts, 1):
            self._check_segments_of(version=step - 1)
            rollouts = self._read(self._reader.rollouts, verdict)
            if rollouts.groups:
                verdict.check_mismatch(rollouts)
            if self._holds(verdict):
                verdict.check_gradient(self._learner.update(step, rollouts.groups)["grad_norm"], rollouts)
            if verdict.claim.is_evaluated and self._holds(verdict):
                self._check_evaluation(verdict)
            outcome.steps.append({"step": step} | verdict.metrics)
            if not self._holds(verdict):
                outcome.findings = verdict.findings
                break
            if self._job.is_main:
                metrics = "  ".join(f"{name} {value:.2g}" for name, value in verdict.metrics.items())
                print(f"step {step:3}/{len(self._verdicts)}  {metrics}", flush=True)
        return outcome

    def _check_evaluation(self, verdict: StepVerdict) -> None:
        evaluation = self._read(self._reader.evaluation, verdict)
        if self._config.eval.samples:
            self._check_draws(verdict, evaluation, verdict.claim.has_seeded_draws)
        elif shortfalls := self._scorer.shortfalls(evaluation.samples):
            verdict.check_greedy(shortfalls, evaluation)

    def _check_segments_of(self, version: int) -> None:
        """Check all that the trainer's current weights generated. Records are read anew, so memory stays flat."""
        is_seeded = self._verdicts[version].claim.has_seeded_draws  # step `version + 1` generated all of them
        for segments in self._config.rollout.schedule.rounds(version):
            for step, segment in segments.items():
                if step <= len(self._verdicts):
                    verdict, read = self._verdicts[step - 1], partial(self._reader.segments, segment=segment)
                    self._check_draws(verdict, self._read(read, verdict), is_seeded)

    def _check_draws(self, verdict: StepVerdict, recorded: Recorded, is_seeded: bool) -> None:
        draws = self._scorer.draws(recorded.samples)
        if recorded.samples:
            self._tally += draws.tally
            verdict.check_draws(draws, self._tally, is_seeded, recorded)

    def _read(self, read: Callable[[int], Recorded], verdict: StepVerdict) -> Recorded:
        try:
            return read(verdict.claim.step) if self._job.is_main else Recorded()
        except UnreadableRecord as error:
            rule = "text" if isinstance(error, FalseText) else "records"
            finding = Finding(rule, str(error), error.line, file=error.path, step=verdict.claim.step)
            if finding not in verdict.findings:
                verdict.findings.append(finding)
            return Recorded()

    def _holds(self, verdict: StepVerdict) -> bool:
        """Tell every rank whether rank 0 has found the step true so far."""
        return self._job.broadcast(not verdict.findings)
