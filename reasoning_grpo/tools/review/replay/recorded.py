"""Read a step's records back as the samples that the run had. Prompts are rebuilt from the problems."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from reasoning_grpo.algorithm.seeds import evaluation_step
from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId, Verdict
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import EvalRow, GroupRow, UnreadableRecord, read_rows
from reasoning_grpo.runtime.output.tokens import read_tokens
from reasoning_grpo.tools.findings import Finding


class FalseText(UnreadableRecord):
    """A completion's token ids contradict its row."""


@dataclass(frozen=True)
class Recorded:
    """One segment of a step's completions, or an evaluation. Every rank knows which, and only rank 0 has samples."""

    step: int
    temperature: float
    segment_tokens: int
    segment: int = 0
    is_evaluation: bool = False
    file: Path = Path()
    samples: list[Sample] = field(default_factory=list)  # their earlier segments are part of their prompts
    lines: list[int] = field(default_factory=list)  # each sample's line in the file

    @property
    def start(self) -> int:
        """The number of each completion's tokens before this segment."""
        return self.segment * self.segment_tokens

    def before_segment(self, sample: Sample) -> Sample:
        """Return the sample as the rollout worker received it."""
        prompt_length = len(sample.prompt_ids) - self.start
        return Sample(
            sample.prompt_ids[:prompt_length],
            Completion(sample.prompt_ids[prompt_length:], [], finished=False),
            id=sample.id,
            problem=sample.problem,
            weight_versions=[(0, self.segment_tokens)] * self.segment,  # only their number enters the seed
        )

    def finding(self, rule: str, message: str, index: int | None = None) -> Finding:
        return Finding(rule, message, None if index is None else self.lines[index], file=self.file, step=self.step)


class RecordReader:
    def __init__(self, config: Config, run: RunFolder, tokens: Tokens, vocabulary: int) -> None:
        self._config, self._run, self._tokens, self._vocabulary = config, run, tokens, vocabulary
        self._stop_ids = set(tokens.stop_ids)
        # A custom reward may read a problem's other columns, which the records leave out.
        with_columns = [*run.data.load("train"), *run.data.load("eval")] if config.verifier.reward else []
        self._problems = {problem.id: problem for problem in with_columns}

    def groups(self, step: int) -> dict[int, Group]:
        """Return a training step's whole completions, by the line of their group."""
        path, groups = self._run.rollouts(step), {}
        rows = list(read_rows(path, GroupRow))
        count = sum(len(row.completions) for _, row in rows)
        stored = iter(read_tokens(self._run.rollout_tokens(step), count, with_logprobs=True))
        for line, row in rows:
            groups[line] = group = Group([])
            prompt_ids = self._tokens.prompt_ids(row.question)
            for candidate, (text, verdict) in enumerate(zip(row.completions, row.verdicts, strict=True)):
                completion = self._completion(*next(stored), text, verdict, path, line)
                sample_id = SampleId(step, row.draw, candidate)
                group.samples.append(self._sample(prompt_ids, completion, sample_id, row.problem, verdict))
            if [len(sample.completion.token_ids) for sample in group.samples] != row.lengths:
                raise FalseText("The recorded lengths differ from those of the completions' token ids.", path, line)
            group.selected = [group.samples[candidate] for candidate in row.chosen]
            for sample, advantage in zip(group.selected, row.advantages, strict=True):
                sample.in_loss, sample.advantage = True, advantage
        return groups

    def filled(self, empty: Recorded) -> Recorded:
        return self._evaluation(empty) if empty.is_evaluation else self._segments(empty)

    def _segments(self, empty: Recorded) -> Recorded:
        """Take this segment of each completion that reaches it. A verdict belongs to a completion's last segment."""
        recorded = replace(empty, file=self._run.rollouts(empty.step), samples=[], lines=[])
        start, stop = recorded.start, recorded.start + recorded.segment_tokens
        for line, group in self.groups(recorded.step).items():
            for sample in group.samples:
                whole = sample.completion
                if ids := whole.token_ids[start:stop]:
                    part = Completion(ids, whole.logprobs[start:stop], finished=ids[-1] in self._stop_ids)
                    verdict = sample.verdict if part.finished else Verdict.TRUNCATED
                    prompt_ids = sample.prompt_ids + whole.token_ids[:start]
                    recorded.samples.append(replace(sample, prompt_ids=prompt_ids, completion=part, verdict=verdict))
                    recorded.lines.append(line)
        return recorded

    def _evaluation(self, empty: Recorded) -> Recorded:
        step, per_problem = empty.step, self._config.eval.samples
        recorded = replace(empty, file=self._run.evaluation(step), samples=[], lines=[])
        rows = list(read_rows(recorded.file, EvalRow))
        stored = read_tokens(self._run.evaluation_tokens(step), len(rows), with_logprobs=bool(per_problem))
        for number, ((line, row), tokens) in enumerate(zip(rows, stored, strict=True)):
            completion = self._completion(*tokens, row.completion, row.verdict, recorded.file, line)
            sample_id = SampleId(evaluation_step(step), *divmod(number, per_problem or 1))
            prompt_ids = self._tokens.prompt_ids(row.question)
            recorded.samples.append(self._sample(prompt_ids, completion, sample_id, row.problem, row.verdict))
            recorded.lines.append(line)
        return recorded

    def _sample(
        self, prompt_ids: list[int], completion: Completion, sample_id: SampleId, problem: Problem, verdict: Verdict
    ) -> Sample:
        problem = self._problems.get(problem.id, problem)
        return Sample(prompt_ids, completion, id=sample_id, problem=problem, verdict=verdict)

    def _completion(
        self, ids: list[int], logprobs: list[float], text: str, verdict: Verdict, path: Path, line: int
    ) -> Completion:
        if max(ids) >= self._vocabulary or self._tokens.decode(ids) != text:
            raise FalseText("A completion's text is not what its token ids decode to.", path, line)
        finished, limit = ids[-1] in self._stop_ids, self._config.rollout.max_new_tokens
        has_valid_length = len(ids) <= limit if finished else len(ids) == limit
        verdict_agrees = finished == (verdict is not Verdict.TRUNCATED)
        if not (has_valid_length and verdict_agrees and self._stop_ids.isdisjoint(ids[:-1])):
            raise FalseText("A completion does not end at its first stop token, or at the length limit.", path, line)
        return Completion(ids, logprobs, finished)


def unread_segment(config: Config, step: int, segment: int) -> Recorded:
    return Recorded(step, config.rollout.temperature, config.rollout.schedule.segment_tokens, segment)


def unread_evaluation(config: Config, step: int) -> Recorded:
    temperature = config.rollout.temperature if config.eval.samples else 0.0
    return Recorded(step, temperature, config.rollout.max_new_tokens, is_evaluation=True)


def record_finding(error: UnreadableRecord, step: int) -> Finding:
    rule = "text" if isinstance(error, FalseText) else "records"
    return Finding(rule, str(error), error.line, file=error.path, step=step)
