"""What a rank does for `replay`: the loop of a run, with the records in the place of the engine."""

from collections.abc import Callable
from pathlib import Path

import torch

from reasoning_grpo.compliance.findings import Finding
from reasoning_grpo.config import Config, changed
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.distributed.job import Job, join_job
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.replay.answers import AnswerReader, Answers, FalseText
from reasoning_grpo.replay.claims import CLAIMS, LIMITS, OUTCOME, Claims, Outcome
from reasoning_grpo.replay.judging import StepVerdict
from reasoning_grpo.replay.scoring import Scorer
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.stored_rows import UnreadableRecord
from reasoning_grpo.training.trainer import Trainer

NO_ANSWERS = Answers([], Path(), [])


def retrain(config: Config, folder: RunFolder, model_folder: Path, _: PreparedData) -> None:
    claims = Claims.model_validate_json((folder.path / CLAIMS).read_bytes())
    with join_job(config.system) as job:
        outcome = _Replay(config, claims, model_folder, job).outcome()
        if job.leads:
            (folder.path / OUTCOME).write_text(outcome.model_dump_json(), encoding="utf-8")


class _Replay:
    """Only the first rank reads and judges."""

    def __init__(self, config: Config, claims: Claims, model_folder: Path, job: Job) -> None:
        self._config, self._job = config, job
        self._precision = claims.precision if job.precision == "fp32" else job.precision
        self._verdicts = [StepVerdict(claim, LIMITS[self._precision]) for claim in claims.steps]
        # The scorer does the guard's work, on every answer. Lag changes nothing else in the trainer.
        unguarded = changed(config, {"rollout.max_lag": 0, "rollout.max_logprob_gap": 1e300})
        self._trainer = Trainer(unguarded, model_folder, job)
        vocabulary = model_shape(model_folder).config.vocab_size
        self._scorer = Scorer(self._trainer, job, config.rollout.temperature, vocabulary)
        self._reader = AnswerReader(config, RunFolder(claims.run), Tokens(model_folder, config), vocabulary)
        self._rollouts: dict[int, Answers] = {}
        self._counts = torch.zeros(())

    def outcome(self) -> Outcome:
        outcome = Outcome(precision=self._precision)
        for step, verdict in enumerate(self._verdicts, 1):
            # Under lag, the next step's answers come from the weights that this step starts with.
            for upcoming in self._verdicts[step - 1 : step + self._config.rollout.max_lag]:
                if upcoming.claim.step not in self._rollouts:
                    self._score_rollouts(upcoming)
            if self._holds(verdict):
                answers = self._rollouts.pop(step)
                verdict.judge_gradient(self._trainer.update(step, answers.groups)["grad_norm"], answers)
            if verdict.claim.is_evaluated and self._holds(verdict):
                answers = self._read(self._reader.evaluation, verdict)
                if shortfalls := self._scorer.shortfalls(answers.groups):
                    verdict.judge_evaluation(answers, shortfalls)
            outcome.steps.append({"step": step} | verdict.figures)
            if not self._holds(verdict):
                outcome.findings = verdict.findings
                break
            if self._job.leads:
                figures = "  ".join(f"{name} {value:.2g}" for name, value in verdict.figures.items())
                print(f"step {step:3}/{len(self._verdicts)}  {figures}", flush=True)
        return outcome

    def _score_rollouts(self, verdict: StepVerdict) -> None:
        answers = self._rollouts[verdict.claim.step] = self._read(self._reader.rollouts, verdict)
        draws = self._scorer.draws(answers.groups)
        if answers.groups:
            self._counts = self._counts + draws.counts
            verdict.judge_rollouts(self._config, answers, draws, self._counts)

    def _read(self, read: Callable[[int], Answers], verdict: StepVerdict) -> Answers:
        try:
            return read(verdict.claim.step) if self._job.leads else NO_ANSWERS
        except UnreadableRecord as error:
            rule = "text" if isinstance(error, FalseText) else "records"
            verdict.findings.append(Finding(rule, str(error), error.line, file=error.path, step=verdict.claim.step))
            return NO_ANSWERS

    def _holds(self, verdict: StepVerdict) -> bool:
        """The first rank's word, for all."""
        return not self._job.everyone.total([len(verdict.findings) if self._job.leads else 0])[0]
