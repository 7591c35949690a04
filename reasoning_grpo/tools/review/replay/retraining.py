"""The ranks' part of `replay`: the loop of a run, with the records in the place of the engine."""

from collections.abc import Callable
from functools import partial

from reasoning_grpo.config.rounding import ROUNDING, lowest_rounding
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.runtime.launch.context import RankContext
from reasoning_grpo.runtime.launch.stages import start_trainer
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import UnreadableRecord
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.replay.claims import Claims, Outcome
from reasoning_grpo.tools.review.replay.drift import OUTLIER_SHARE, ROUTED_OUTLIER_SHARE, Drift, Outliers
from reasoning_grpo.tools.review.replay.near_ties import WatchingLearner
from reasoning_grpo.tools.review.replay.recorded import FalseText, Recorded, RecordReader
from reasoning_grpo.tools.review.replay.scoring import FrozenModel, LogitsCopy, Scorer
from reasoning_grpo.tools.review.replay.verdicts import StepVerdict
from reasoning_grpo.training.protocol import LogitsTrainer


def retrain(rank: RankContext, claims: Claims) -> Outcome:
    shape = model_shape(rank.model_folder)
    trainer = start_trainer(rank, shape)
    # It needs no guard, since the scorer compares the log-probs of every completion.
    learner = WatchingLearner(rank.config, rank.job, rank.layout, shape, trainer, guard=None)
    if claims.checkpoint:
        try:
            learner.trainer.load(claims.checkpoint)
        except Exception as error:  # a trainer's files may be of any kind
            raise BadInput(f"The checkpoint {claims.checkpoint} does not load: {first_line(error)}.") from error
        learner.version = claims.start
    model = learner.trainer if isinstance(learner.trainer, LogitsTrainer) else LogitsCopy(rank, learner)
    return _Replay(rank, claims, model).train(learner)


def confirm_evaluation(rank: RankContext, claims: Claims) -> Outcome:
    """Check the last step's evaluation. The rank's model folder holds that step's weights, so nothing is trained."""
    return _Replay(rank, claims, FrozenModel(rank)).evaluate()


class _Replay:
    """Every rank trains and scores. Only rank 0 reads the records and checks the results."""

    def __init__(self, rank: RankContext, claims: Claims, model: LogitsTrainer) -> None:
        config, job, shape = rank.config, rank.job, model_shape(rank.model_folder)
        self._config, self._job, self._start = config, job, claims.start
        precisions, has_experts = [*claims.precisions, job.precision], bool(shape.experts)
        limits = ROUNDING[precision := lowest_rounding(precisions)]
        if claims.widens_mismatch:
            limits = limits.widened(has_experts, precisions)
        share = ROUTED_OUTLIER_SHARE if has_experts and precision != "fp32" else OUTLIER_SHARE
        self._drift, self._outcome = (
            Drift(Outliers(share, claims.tokens), limits.drift_growth),
            Outcome(precision=precision, limits=limits),
        )
        self._verdicts = [StepVerdict(config, claim, limits, self._drift, has_experts) for claim in claims.steps]
        self._scorer = Scorer(rank, model)
        tokens = Tokens(rank.model_folder, config)
        self._reader = RecordReader(config, RunFolder(claims.run), tokens, shape.config.vocab_size)

    def train(self, learner: WatchingLearner) -> Outcome:
        for verdict in self._verdicts[self._start :]:
            step = verdict.claim.step
            self._check_segments_of(version=step - 1)
            rollouts = self._read(self._reader.rollouts, verdict)
            if rollouts.groups:
                verdict.check_mismatch(rollouts)
            if self._holds(verdict):
                (learner.noise,), learner.near_ties = self._job.everyone.all_reduce_max([self._drift.noise]), []
                verdict.check_gradient(learner.update(step, rollouts.groups)["grad_norm"], rollouts)
                if learner.near_ties:
                    self._drift.allow_jump(min(learner.near_ties), verdict.limits.step_gap)
            if verdict.claim.is_evaluated and self._holds(verdict):
                self._check_evaluation(verdict)
            self._record(verdict)
            if not self._holds(verdict):
                break
            if self._job.is_main:
                metrics = "  ".join(f"{name} {value:.2g}" for name, value in verdict.metrics.items())
                remark = "  undecided" if self._outcome.first_undecided_step else ""
                print(f"step {step:3}/{len(self._verdicts)}  {metrics}{remark}", flush=True)
            self._drift.end_step(verdict.levels)
        return self._outcome

    def evaluate(self) -> Outcome:
        verdict = self._verdicts[-1]
        evaluation = self._check_evaluation(verdict)
        if verdict.tokens:
            verdict.check_mismatch(evaluation)
        self._record(verdict)
        return self._outcome

    def _record(self, verdict: StepVerdict) -> None:
        outcome, step = self._outcome, verdict.claim.step
        outcome.steps.append({"step": step, "noise": self._drift.noise} | verdict.metrics)
        outcome.findings += verdict.findings
        outcome.tokens += verdict.tokens
        outcome.recomputed_tokens += verdict.recomputed_tokens
        outcome.outliers += verdict.excused_tokens
        if verdict.is_undecided:
            outcome.first_undecided_step = outcome.first_undecided_step or step

    def _check_evaluation(self, verdict: StepVerdict) -> Recorded:
        evaluation = self._read(self._reader.evaluation, verdict)
        if self._config.eval.samples:
            self._check_draws(verdict, evaluation, made_by=verdict)
        elif shortfalls := self._scorer.shortfalls(evaluation.samples):
            verdict.check_greedy(shortfalls, evaluation)
        return evaluation

    def _check_segments_of(self, version: int) -> None:
        """Check all that the trainer's current weights generated. Records are read anew, so memory stays flat."""
        for segments in self._config.rollout.schedule.rounds(version):
            for step, segment in segments.items():
                if step <= len(self._verdicts):
                    verdict, read = self._verdicts[step - 1], partial(self._reader.segments, segment=segment)
                    self._check_draws(verdict, self._read(read, verdict), self._verdicts[version], segment)

    def _check_draws(self, verdict: StepVerdict, recorded: Recorded, made_by: StepVerdict, segment: int = 0) -> None:
        draws = self._scorer.draws(recorded.samples, segment)
        if recorded.samples:
            verdict.check_draws(draws, made_by.claim, recorded)

    def _read(self, read: Callable[[int], Recorded], verdict: StepVerdict) -> Recorded:
        try:
            return read(verdict.claim.step) if self._job.is_main else Recorded()
        except UnreadableRecord as error:
            rule = "text" if isinstance(error, FalseText) else "records"
            verdict.fail(Finding(rule, str(error), error.line, file=error.path, step=verdict.claim.step))
            return Recorded()

    def _holds(self, verdict: StepVerdict) -> bool:
        """Tell every rank whether rank 0 has found nothing false in the step so far."""
        return self._job.broadcast(not verdict.findings)
