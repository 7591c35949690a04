"""Read a step's records back as the samples that the run had. Prompts are rebuilt from the problems."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from reasoning_grpo.algorithm.seeds import evaluation_step
from reasoning_grpo.config import Config
from reasoning_grpo.models.replies import ReplyFormat
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.rows import EvalRow, GroupRow, ProblemRow, UnreadableRecord, read_rows
from reasoning_grpo.output.token_records import read_tokens
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId, Turn, Verdict
from reasoning_grpo.rollout.responder import EnvironmentResponder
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
    wholes: dict[SampleId, Sample] = field(default_factory=dict)  # the samples with all their segments

    @property
    def start(self) -> int:
        """The number of each completion's tokens before this segment."""
        return self.segment * self.segment_tokens

    def before_segment(self, sample: Sample) -> Sample:
        """Return the sample as the rollout worker received it."""
        versions = [(0, self.segment_tokens)] * self.segment  # only their number enters the seed
        return replace(beginning_of(self.wholes.get(sample.id, sample), self.start), weight_versions=versions)

    def finding(self, rule: str, message: str, index: int | None = None) -> Finding:
        return Finding(rule, message, None if index is None else self.lines[index], file=self.file, step=self.step)


class RecordReader:
    def __init__(
        self, config: Config, run: RunFolder, tokens: Tokens, vocabulary: int, responder: EnvironmentResponder | None
    ) -> None:
        self._config, self._run, self._tokens, self._vocabulary = config, run, tokens, vocabulary
        self._stop_ids, self._responder = set(tokens.stop_ids), responder
        # Custom code may read a problem's other columns, which the records leave out.
        with_columns = [*run.data.load("train"), *run.data.load("eval")] if config.reports_reward else []
        self._problems = {problem.id: problem for problem in with_columns}

    def groups(self, step: int) -> dict[int, Group]:
        """Return a training step's whole completions, by the line of their group."""
        path, groups = self._run.rollouts(step), {}
        rows = list(read_rows(path, GroupRow))
        count = sum(len(row.completions) for _, row in rows)
        stored = iter(read_tokens(self._run.rollout_tokens(step), count, with_logprobs=True))
        for (line, row), (problem, prompt_ids) in zip(rows, self._prompts([row for _, row in rows]), strict=True):
            groups[line] = group = Group([])
            candidates = zip(row.completions, row.verdicts, row.episodes, strict=True)
            for candidate, (text, verdict, turns) in enumerate(candidates):
                completion = self._completion(*next(stored), text, verdict, turns, path, line)
                key = SampleId(step, row.draw, candidate)
                group.samples.append(
                    Sample(prompt_ids, completion, id=key, problem=problem, verdict=verdict, turns=turns)
                )
            if [sample.sampled_tokens for sample in group.samples] != row.lengths:
                raise FalseText("The recorded lengths differ from those of the completions' token ids.", path, line)
            group.selected = [group.samples[candidate] for candidate in row.chosen]
            for sample, advantage in zip(group.selected, row.advantages, strict=True):
                sample.in_loss, sample.advantage = True, advantage
        return groups

    def filled(self, empty: Recorded) -> Recorded:
        return self._evaluation(empty) if empty.is_evaluation else self._segments(empty)

    def _segments(self, empty: Recorded) -> Recorded:
        """Take this segment of each completion that reaches it. A verdict belongs to a completion's last segment."""
        recorded = replace(empty, file=self._run.rollouts(empty.step), samples=[], lines=[], wholes={})
        start, stop = recorded.start, recorded.start + recorded.segment_tokens
        for line, group in self.groups(recorded.step).items():
            for sample in group.samples:
                if (part := segment_of(sample, start, stop)).sampled_tokens:
                    part.verdict = sample.verdict if part.completion.finished else Verdict.TRUNCATED
                    recorded.samples.append(part)
                    recorded.lines.append(line)
                    recorded.wholes[sample.id] = sample
        return recorded

    def _evaluation(self, empty: Recorded) -> Recorded:
        step, per_problem = empty.step, self._config.eval.samples
        recorded = replace(empty, file=self._run.evaluation(step), samples=[], lines=[])
        rows = list(read_rows(recorded.file, EvalRow))
        stored = read_tokens(self._run.evaluation_tokens(step), len(rows), with_logprobs=bool(per_problem))
        prompts = self._prompts([row for _, row in rows])
        for number, ((line, row), tokens, (problem, prompt_ids)) in enumerate(zip(rows, stored, prompts, strict=True)):
            turns, verdict = row.turns or [], row.verdict
            completion = self._completion(*tokens, row.completion, verdict, turns, recorded.file, line)
            key = SampleId(evaluation_step(step), *divmod(number, per_problem or 1))
            recorded.samples.append(
                Sample(prompt_ids, completion, id=key, problem=problem, verdict=verdict, turns=turns)
            )
            recorded.lines.append(line)
        return recorded

    def _prompts(self, rows: Sequence[ProblemRow]) -> list[tuple[Problem, list[int]]]:
        problems = [self._problems.get(row.id, row.problem) for row in rows]
        if self._responder:
            return list(zip(problems, self._responder.prompts(problems), strict=True))
        return [(problem, self._tokens.prompt_ids(problem.question)) for problem in problems]

    def _completion(
        self,
        ids: list[int],
        logprobs: list[float],
        text: str,
        verdict: Verdict,
        turns: list[Turn],
        path: Path,
        line: int,
    ) -> Completion:
        if max(ids) >= self._vocabulary or not self._is_text_of(ids, text, turns):
            raise FalseText("A completion's text is not what its token ids decode to.", path, line)
        finished = ids[-1] in self._stop_ids and not (turns and turns[-1].replies)
        limit = self._config.rollout.max_new_tokens
        has_valid_length = len(ids) <= limit if finished else len(ids) == limit
        verdict_agrees = finished == (verdict is not Verdict.TRUNCATED)
        if not (has_valid_length and verdict_agrees and (turns or self._stop_ids.isdisjoint(ids[:-1]))):
            raise FalseText("A completion does not end at its first stop token, or at the length limit.", path, line)
        return Completion(ids, logprobs, finished)

    def _is_text_of(self, ids: list[int], text: str, turns: list[Turn]) -> bool:
        if self._responder:
            return is_transcript_of(ids, turns, self._tokens, self._responder.format)
        return self._tokens.decode(ids) == text


def unread_segment(config: Config, step: int, segment: int) -> Recorded:
    return Recorded(step, config.rollout.temperature, config.rollout.schedule.segment_tokens, segment)


def unread_evaluation(config: Config, step: int) -> Recorded:
    temperature = config.rollout.temperature if config.eval.samples else 0.0
    return Recorded(step, temperature, config.rollout.max_new_tokens, is_evaluation=True)


def record_finding(error: UnreadableRecord, step: int) -> Finding:
    rule = "text" if isinstance(error, FalseText) else "records"
    return Finding(rule, str(error), error.line, file=error.path, step=step)


def is_transcript_of(ids: list[int], turns: Sequence[Turn], tokens: Tokens, replies: ReplyFormat) -> bool:
    """Test that the ids are these turns and replies, and nothing else. The audit has confirmed the replies' text."""
    stop_ids, start = set(tokens.stop_ids), 0
    for turn in turns:
        sampled, end = ids[start : start + turn.tokens], start + turn.tokens
        if len(sampled) != turn.tokens or not stop_ids.isdisjoint(sampled[:-1]):
            return False
        has_ended = sampled[-1] in stop_ids
        if (turn.text, turn.calls) != (tokens.decode(sampled), replies.calls(sampled) if has_ended else []):
            return False
        if turn.replies and not has_ended:
            return False
        reply_ids = replies.reply_ids(sampled[-1], turn.calls, turn.replies) if turn.replies else []
        start = end + turn.reply_tokens
        if not ids[end:start] == ids[end : end + len(reply_ids)] == reply_ids[: len(ids) - end]:  # it may be truncated
            return False
    return start == len(ids)


def segment_of(sample: Sample, start: int, stop: int) -> Sample:
    """Return the tokens from `start` to `stop`, with the earlier ones in the prompt. Turns keep their numbers."""
    whole, turns, place = sample.completion, [], 0

    def overlap(begin: int, end: int) -> int:
        return max(0, min(end, stop) - max(begin, start))

    for turn in sample.turns:
        reply_start = place + turn.tokens
        turns.append(Turn(overlap(place, reply_start), overlap(reply_start, reply_start + turn.reply_tokens)))
        place = reply_start + turn.reply_tokens
    finished = whole.finished and len(whole.token_ids) <= stop
    part = Completion(whole.token_ids[start:stop], whole.logprobs[start:stop], finished)
    return replace(sample, prompt_ids=sample.prompt_ids + whole.token_ids[:start], completion=part, turns=turns)


def beginning_of(sample: Sample, length: int) -> Sample:
    """Return the sample as it was at that length, with the turns that had ended and the rest of an open reply."""
    ids, place = sample.completion.token_ids, 0
    beginning = Sample(sample.prompt_ids, Completion(ids[:length], [], False), id=sample.id, problem=sample.problem)
    for turn in sample.turns:
        if (reply_start := place + turn.tokens) > length:
            break
        place = reply_start + turn.reply_tokens
        beginning.turns.append(replace(turn, reply_tokens=min(place, length) - reply_start))
        beginning.pending_reply = ids[length:place]
    return beginning
