"""The ranks' part of `replay`: the loop of a run, with the records in the place of the engine.

Rounding differences grow with every update, so a replay's weights may drift from an honest run's. If a test fails, the
reviewer therefore trains a second replay on the same tokens, with noise of its own. If the two replays still agree at
that step, drift is no excuse and the step is false. Otherwise it is undecided.
"""

import gc
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.launch.stages import RankContext, start_learner, start_rollouts
from reasoning_grpo.launch.tasks import verified_environment
from reasoning_grpo.models.shape import model_shape
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.rows import UnreadableRecord
from reasoning_grpo.records import Group, Sample, SampleId, split_turns, turns_of
from reasoning_grpo.rollout.environment import VerifiedEnvironment
from reasoning_grpo.rollout.manager import RolloutManager
from reasoning_grpo.tools.findings import Finding
from reasoning_grpo.tools.review.records.recorded import (
    Recorded,
    RecordReader,
    record_finding,
    unread_evaluation,
    unread_segment,
)
from reasoning_grpo.tools.review.records.steps import StepClaim
from reasoning_grpo.tools.review.replay import draws as token_tests
from reasoning_grpo.tools.review.replay import limits
from reasoning_grpo.tools.review.replay.claims import Claims, Outcome
from reasoning_grpo.tools.review.replay.outcomes import Regenerator
from reasoning_grpo.tools.review.replay.provenance import Directions, Excerpt
from reasoning_grpo.tools.review.replay.scoring import Draws, Scorer, Tally

PROBE_SAMPLES = 64  # of each segment or evaluation, on which the two replays are compared
EXACT_SHARE = 1e-3  # with no more shortfall per nat of surprisal, the tokens are their seeds' own
Result = TypeVar("Result")


def retrain(rank: RankContext, claims: Claims) -> Outcome:
    with verified_environment(_grading_rank(rank, claims), claims.grading_contract) as environment:
        rollouts = start_rollouts(rank, environment, for_training=True)
        rollouts.sleep()
        outcome = _Replay(rank, claims, rollouts, _Records(rank, claims, environment)).verdict()
        rollouts.close()
    return outcome


def measure_passing_weights(rank: RankContext, claims: Claims) -> Outcome:
    """Generate the passing evaluation again. The rank's model folder holds its weights, so nothing is trained."""
    with verified_environment(_grading_rank(rank, claims), claims.grading_contract) as environment:
        rollouts = start_rollouts(rank, environment, for_training=False)
        records, regenerator = _Records(rank, claims, environment), Regenerator(rank.config, claims, rollouts)
        evaluation = records.filled(unread_evaluation(rank.config, len(claims.steps)))
        findings = regenerator.check_evaluation(evaluation)
        rollouts.close()
    return Outcome(findings=records.faults + findings, accuracy=regenerator.accuracy, p_values=regenerator.p_values)


def _grading_rank(rank: RankContext, claims: Claims) -> RankContext:
    """Grade with the function that the reviewer named. A name from the log is never imported."""
    verifier = rank.config.verifier.model_copy(update={"reward": rank.config.verifier.reward and claims.reward})
    return replace(rank, config=rank.config.model_copy(update={"verifier": verifier}))


class _Records:
    """Reads on rank 0. The other ranks get nothing, and so does rank 0 for a record that is at fault."""

    def __init__(self, rank: RankContext, claims: Claims, environment: VerifiedEnvironment) -> None:
        self._reader, self.faults = None, list[Finding]()
        if rank.job.is_main:
            run, vocabulary = RunFolder(claims.run), model_shape(rank.model_folder).config.vocab_size
            self._reader = RecordReader(rank.config, run, environment.tokens, vocabulary, environment.responder)

    def filled(self, empty: Recorded) -> Recorded:
        return self._read(lambda reader: reader.filled(empty), empty.step) or empty

    def groups(self, step: int) -> list[Group]:
        return self._read(lambda reader: list(reader.groups(step).values()), step) or []

    def _read(self, read: Callable[[RecordReader], Result], step: int) -> Result | None:
        try:
            return read(self._reader) if self._reader else None
        except UnreadableRecord as error:
            self.faults.append(record_finding(error, step))
            return None


class _Training:
    """One replay's trainer. It learns from the recorded tokens, with its own log-probs in place of the engine's."""

    def __init__(self, rank: RankContext, claims: Claims, records: _Records) -> None:
        self._config, self._claims, self._records = rank.config, claims, records
        self._logprobs: dict[SampleId, dict[int, np.ndarray]] = defaultdict(dict)  # by the place of their first token
        self.learner = start_learner(rank, guard=None)
        self.scorer = Scorer(rank, self.learner)

    def restore(self) -> None:
        if checkpoint := self._claims.checkpoint:
            try:
                self.learner.trainer.load(checkpoint)
            except Exception as error:  # a trainer's files may be of any kind
                raise BadInput(f"The checkpoint {checkpoint} does not load: {first_line(error)}.") from error
            self.learner.version = self._claims.start

    def segments(self, step: int) -> Iterator[Recorded]:
        """Yield all that was generated during this step. Records are read anew, so memory stays flat under lag."""
        for segments in self._config.rollout.schedule.waves(version=step - 1):
            for of_step, segment in segments.items():
                if of_step <= len(self._claims.steps):
                    yield self._records.filled(unread_segment(self._config, of_step, segment))

    def remember(self, recorded: Recorded, logprobs: list[Tensor]) -> None:
        for sample, values in zip(recorded.samples, logprobs, strict=True):
            if sample.in_loss:
                turns = split_turns(sample)
                for turn, of_turn in zip(turns, values.split([turn.sampled_tokens for turn in turns]), strict=True):
                    start = recorded.start + len(turn.prompt_ids) - len(sample.prompt_ids)
                    self._logprobs[sample.id][start] = of_turn.numpy()

    def update(self, step: int, groups: list[Group]) -> float:
        """Train on a step, and return the gradient norm.

        Recorded log-probs set the importance weights, through which a submitter could have any gradient confirmed.
        So they count only within rounding of the replay's own, unless the recipe masks tokens by them.
        """
        reach = np.inf if self._config.loss.importance_mask else limits.LOGPROB_INFLUENCE
        for sample in (sample for group in groups for sample in group.selected):
            logged = sample.completion.logprobs
            for start, own in self._logprobs.pop(sample.id, {}).items():
                tokens = slice(start, start + len(own))
                logged[tokens] = np.nan_to_num(logged[tokens]).clip(own - reach, own + reach).tolist()
        return self.learner.update(step, groups)["grad_norm"]


class _Replay:
    """Every rank trains, scores and generates. Only rank 0 has the records, and so the findings."""

    def __init__(self, rank: RankContext, claims: Claims, rollouts: RolloutManager, records: _Records) -> None:
        config, self._shape = rank.config, model_shape(rank.model_folder)
        self._rank, self._job, self._claims, self._rollouts = rank, rank.job, claims, rollouts
        self._limits = limits.TokenLimits.of(bool(self._shape.experts), config.rollout.temperature)
        self._records, self._regenerator = records, Regenerator(config, claims, rollouts)
        self._outcome, self._tally = Outcome(), Tally(torch.zeros(()), torch.zeros(()))
        self._doubts: list[Finding] = []  # the failures that drift could explain
        self._probes: list[tuple[Tensor, dict[str, float]]] = []  # of each `Recorded`: log-probs, and p-values so far
        self._before_drift: dict[str, float] = {}  # the last of those p-values at which the two replays agreed
        self._own_samples: list[Sample] = []  # of the last probe, if its records failed
        self._metrics: dict[int, dict[str, float]] = defaultdict(dict)
        self._directions: Directions | None = None
        self._replayed: Excerpt = {}  # the first replay's last weights, if it came that far

    def verdict(self) -> Outcome:
        outcome = self._outcome
        self._first_replay()
        outcome.accuracy, outcome.p_values = self._regenerator.accuracy, self._regenerator.p_values
        outcome.regenerated = self._regenerator.length.pairs
        falls_short = bool(outcome.accuracy and not outcome.accuracy.is_confirmed)
        is_in_doubt = bool(self._doubts) or falls_short or outcome.has_own_weights is False
        probes, is_late = self._probes, not self._is_early(self._claims.start + len(outcome.steps))
        for attempt in range(limits.SECOND_REPLAYS):
            if not self._job.broadcast(is_in_doubt and not self._records.faults):
                break
            gc.collect()  # the last trainer's memory
            self._probes = list(probes)
            self._second_replay(random.Random(self._claims.seed + attempt))
            is_in_doubt = is_late and bool(self._doubts)
        outcome.findings = [*self._records.faults, *self._doubts]
        if outcome.has_own_weights is False and outcome.drift <= limits.DRIFT and not outcome.findings:
            message = f"The passing weights did not come from this training: the cosine is {outcome.cosine:.2f}."
            outcome.findings.append(Finding("provenance", message, file=self._claims.passing_weights))
        return outcome

    def _first_replay(self) -> None:
        """Test each step, up to the first failure. If there are passing weights to compare with, train to the end."""
        training, claims = _Training(self._rank, self._claims, self._records), self._claims
        if claims.passing_weights:
            initial = training.learner.trainer.weights()
            self._directions = Directions(initial, claims.passing_weights, self._shape.count(), claims.seed)
        training.restore()
        for claim in claims.steps[claims.start :]:
            for recorded in training.segments(claim.step):
                if self._holds():
                    self._check(training, recorded)
                else:
                    training.remember(recorded, training.scorer.logprobs(recorded.samples))
            groups = self._records.groups(claim.step)
            if self._job.broadcast(bool(self._records.faults or (self._doubts and not self._directions))):
                return
            norm = training.update(claim.step, groups)
            if self._holds():
                self._check_update(training, claim, groups, norm)
        if directions := self._directions:
            self._replayed = directions.excerpt(training.learner.trainer.weights())
            self._outcome.cosine = directions.cosine(self._replayed, directions.passing)
            self._outcome.has_own_weights = 1 - self._outcome.cosine <= limits.COSINE_GAP

    def _check_update(self, training: _Training, claim: StepClaim, groups: list[Group], norm: float) -> None:
        step, config = claim.step, self._rank.config
        in_file = replace(unread_segment(config, step, 0), file=RunFolder(self._claims.run).rollouts(step))
        self._doubts += self._regenerator.check_order(groups, in_file)
        error = 1e30 if claim.grad_norm is None else abs(norm - claim.grad_norm) / max(norm, abs(claim.grad_norm), 1e-6)
        self._measured(step, "grad_norm_error", error)
        if self._is_early(step - 1) and not error <= self._limits.grad_norm_error:  # later, one rare sample can move it
            message = f"The gradient norm is {norm:.4g}, and the log says {claim.grad_norm}."
            self._doubts.append(in_file.finding("grad_norm_error", message))
        if claim.is_evaluated and self._holds():
            self._check(training, self._records.filled(unread_evaluation(config, step)))
        if self._holds():
            self._outcome.steps.append({"step": step} | self._metrics[step])
            self._print(step, "  ".join(f"{name} {value:.2g}" for name, value in self._metrics.pop(step).items()))

    def _check(self, training: _Training, recorded: Recorded) -> None:
        """Test what the trainer's current weights generated."""
        learner, regenerator = training.learner, self._regenerator
        draws = training.scorer.draws(recorded)
        is_seeded, is_exact, findings = True, True, list[Finding]()
        if recorded.samples:
            training.remember(recorded, draws.logprobs)
            made_by = self._claims.steps[recorded.step - 1 if recorded.is_evaluation else learner.version]
            is_seeded = token_tests.follow_their_seeds(draws, recorded, made_by)
            is_exact = draws.shortfall <= EXACT_SHARE * draws.surprisal
            findings = list(self._token_findings(draws, recorded, is_seeded, learner.version))
            sampled = sum(map(len, draws.logprobs)) if recorded.temperature else 0
            self._outcome.tokens += sampled
            self._outcome.recomputed_tokens += sampled if is_seeded else 0
        tested = draws
        if self._job.broadcast(bool(findings) and not self._is_early(learner.version)):
            rest = token_tests.without_outliers(draws, recorded, is_seeded, self._limits) if findings else recorded
            tested = training.scorer.draws(rest)
            findings = list(self._token_findings(tested, rest, is_seeded, learner.version)) if rest.samples else []
        self._tally += tested.tally

        is_passing = recorded.is_evaluation and recorded.step == self._claims.passing_step
        is_picked = bool(recorded.samples) and (bool(findings) or regenerator.picks(learner.version, is_exact))
        if self._job.broadcast(is_passing or is_picked):
            self._rollouts.sync_weights(learner.weights(), learner.version)
            if is_passing:
                self._doubts += regenerator.check_evaluation(recorded)
            else:
                self._doubts += regenerator.check_step(recorded, same_seeds=is_seeded)
            self._rollouts.sleep()
        self._doubts += findings

        logprobs = draws.logprobs
        if not self._holds():  # forged tokens could be picked to make the two replays disagree, so use the reviewer's
            self._own_samples = regenerator.latest[:PROBE_SAMPLES]
            logprobs = training.scorer.logprobs(self._own_samples)
        self._probes.append((_probe(logprobs), dict(regenerator.p_values)))

    def _token_findings(self, draws: Draws, recorded: Recorded, is_seeded: bool, version: int) -> Iterator[Finding]:
        rounding = self._limits if self._is_early(version) else self._limits.with_drift()
        if self._is_early(version) and not self._shape.experts:
            entropy = draws.surprisal / sum(map(len, draws.logprobs))
            rounding = rounding.before_drift(self._shape.config.num_hidden_layers, entropy)
        if is_seeded:
            self._measured(recorded.step, "shortfall_share", draws.shortfall / max(draws.surprisal, 1))
            yield from token_tests.shortfall_findings(draws, recorded, rounding)
        if not recorded.temperature:
            return
        yield from token_tests.plausibility_findings(draws, self._tally + draws.tally, recorded, rounding)

        logged = np.concatenate([turn.completion.logprobs for turn in turns_of(recorded.samples)])
        # Under lag, a last segment may hold only a few tokens, of which one may be an outlier.
        errors = (torch.cat(draws.logprobs) - torch.from_numpy(logged)).abs().nan_to_num(1e30, 1e30)
        mismatch = self._measured(recorded.step, "logprob_gap", errors.mean().item())
        if mismatch > rounding.logprob_gap + self._limits.outlier / len(logged):
            message = f"The model's log-probs differ from the recorded ones by {mismatch:.2g} nats per token"
            yield recorded.finding("logprob_gap", f"{message}, past the limit of {rounding.logprob_gap:.2g}.")

    def _second_replay(self, noise: random.Random) -> None:
        """Train again with noise, and drop the doubts if the noise alone has taken the weights elsewhere."""
        training, claims, outcome = _Training(self._rank, self._claims, self._records), self._claims, self._outcome
        training.restore()
        undecided_from = min(claims.start + len(outcome.steps) + 1, len(claims.steps))
        for claim in claims.steps[claims.start :]:
            for recorded in training.segments(claim.step):
                self._compare(training, recorded)
            needs_weights = outcome.has_own_weights is False and (outcome.drift > limits.DRIFT or not self._doubts)
            if self._job.broadcast(not (self._probes or needs_weights)):
                break
            groups = self._records.groups(claim.step)
            for sample in (sample for group in groups for sample in group.selected):
                sample.advantage *= noise.gauss(1, limits.GRADIENT_NOISE)
            training.update(claim.step, groups)
            if claim.is_evaluated:
                evaluation = self._records.filled(unread_evaluation(self._rank.config, claim.step))
                self._compare(training, evaluation)
            self._print(claim.step, f"second replay: drift {outcome.drift:.2g}")
        else:
            if directions := self._directions:
                weights = directions.excerpt(training.learner.trainer.weights())
                between_replays = directions.cosine(weights, self._replayed)
                outcome.has_own_weights = (outcome.cosine or 0) >= limits.least_cosine(between_replays)
        if outcome.drift > limits.DRIFT and (self._doubts or not (outcome.accuracy and outcome.accuracy.is_confirmed)):
            self._doubts, outcome.first_undecided_step = [], undecided_from
            outcome.accuracy, outcome.p_values = None, self._before_drift

    def _compare(self, training: _Training, recorded: Recorded) -> None:
        """Measure the drift: the divergence of the second replay from the first, as a share of the entropy."""
        samples = recorded.samples[: PROBE_SAMPLES if recorded.is_evaluation else None]
        logprobs = training.scorer.logprobs(samples)
        training.remember(replace(recorded, samples=samples), logprobs)
        if self._job.broadcast(len(self._probes) == 1 and bool(self._own_samples)):
            logprobs = training.scorer.logprobs(self._own_samples)
        if self._probes:
            (first, p_values), outcome = self._probes.pop(0), self._outcome
            squares = (_probe(logprobs) - first).square().clamp(max=1)  # so that no one token decides
            drift = (squares.sum() / 2 / (PROBE_SAMPLES - first.sum())).nan_to_num(1).item()
            outcome.drift = max(outcome.drift, drift)
            if outcome.drift <= limits.DRIFT:
                self._before_drift = p_values

    def _is_early(self, version: int) -> bool:
        optimizer = self._rank.config.optimizer
        updates = (version - self._claims.start) * optimizer.mini_batches * optimizer.updates_per_step
        return updates < limits.EARLY_UPDATES

    def _measured(self, step: int, name: str, value: float) -> float:
        self._metrics[step][name] = max(self._metrics[step].get(name, 0), value)
        return value

    def _holds(self) -> bool:
        return self._job.broadcast(not (self._records.faults or self._doubts))

    def _print(self, step: int, text: str) -> None:
        if self._job.is_main:
            print(f"step {step:3}/{len(self._claims.steps)}  {text}", flush=True)


def _probe(logprobs: list[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *logprobs[:PROBE_SAMPLES]])
