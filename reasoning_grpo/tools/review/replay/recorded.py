"""Read a step's records back as the samples that the run had. Prompts are rebuilt from the problems."""

from dataclasses import dataclass, field
from pathlib import Path

from reasoning_grpo.algorithm.seeds import evaluation_step
from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Group, Sample, SampleId, Verdict
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import EvalRow, GroupRow, UnreadableRecord, read_rows
from reasoning_grpo.runtime.output.tokens import read_tokens


class FalseText(UnreadableRecord):
    """A completion's token ids contradict its row."""


@dataclass(frozen=True)
class Recorded:
    """Samples from one file of records. The default is empty, as on every rank but rank 0."""

    file: Path = Path()
    samples: list[Sample] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # each sample's line in the file
    groups: list[Group] = field(default_factory=list)  # only for a training step's whole completions
    segment: int = 0  # which segment of its completion each sample holds


class RecordReader:
    def __init__(self, config: Config, run: RunFolder, tokens: Tokens, vocabulary: int) -> None:
        self._config, self._run, self._tokens, self._vocabulary = config, run, tokens, vocabulary
        self._stop_ids = set(tokens.stop_ids)

    def rollouts(self, step: int) -> Recorded:
        recorded = Recorded(path := self._run.rollouts(step))
        rows = list(read_rows(path, GroupRow))
        count = sum(len(row.completions) for _, row in rows)
        stored = iter(read_tokens(self._run.rollout_tokens(step), count, with_logprobs=True))
        for line, row in rows:
            prompt_ids, group = self._tokens.prompt_ids(row.question), Group([])
            for candidate, (text, verdict) in enumerate(zip(row.completions, row.verdicts, strict=True)):
                completion = self._completion(*next(stored), text, verdict, path, line)
                group.samples.append(Sample(prompt_ids, completion, id=SampleId(step, row.draw, candidate)))
                recorded.lines.append(line)
            if [len(sample.completion.token_ids) for sample in group.samples] != row.lengths:
                raise FalseText("The recorded lengths differ from those of the completions' token ids.", path, line)
            group.selected = [group.samples[candidate] for candidate in row.chosen]
            for sample, advantage in zip(group.selected, row.advantages, strict=True):
                sample.in_loss, sample.advantage = True, advantage
            recorded.samples.extend(group.samples)
            recorded.groups.append(group)
        return recorded

    def segments(self, step: int, segment: int) -> Recorded:
        """Return this segment of each completion that reaches it. The earlier segments become part of the prompt."""
        rollouts, length = self.rollouts(step), self._config.rollout.schedule.segment_tokens
        start, stop = segment * length, (segment + 1) * length
        recorded = Recorded(rollouts.file, segment=segment)
        for sample, line in zip(rollouts.samples, rollouts.lines, strict=True):
            whole = sample.completion
            if ids := whole.token_ids[start:stop]:
                part = Completion(ids, whole.logprobs[start:stop], finished=ids[-1] in self._stop_ids)
                recorded.samples.append(Sample(sample.prompt_ids + whole.token_ids[:start], part, id=sample.id))
                recorded.lines.append(line)
        return recorded

    def evaluation(self, step: int) -> Recorded:
        """Return an evaluation's samples. Each was generated as a single segment."""
        recorded, per_problem = Recorded(path := self._run.evaluation(step)), self._config.eval.samples
        rows = list(read_rows(path, EvalRow))
        stored = read_tokens(self._run.evaluation_tokens(step), len(rows), with_logprobs=bool(per_problem))
        for number, ((line, row), tokens) in enumerate(zip(rows, stored, strict=True)):
            completion = self._completion(*tokens, row.completion, row.verdict, path, line)
            sample_id = SampleId(evaluation_step(step), *divmod(number, per_problem or 1))
            recorded.samples.append(Sample(self._tokens.prompt_ids(row.question), completion, id=sample_id))
            recorded.lines.append(line)
        return recorded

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
