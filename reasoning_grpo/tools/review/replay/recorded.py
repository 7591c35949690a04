"""A step's records as the groups that the run had. Prompts are made again from the problems."""

from dataclasses import dataclass
from pathlib import Path

from reasoning_grpo.algorithm.seeds import derive_seed, evaluation_step, segment_seed
from reasoning_grpo.config import Config
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Candidate, Completion, Group, Sample, Verdict
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.rows import EvalRow, GroupRow, UnreadableRecord, read_rows
from reasoning_grpo.runtime.output.tokens import read_tokens


class FalseText(UnreadableRecord):
    """An answer's ids belie its row."""


@dataclass(frozen=True)
class Answers:
    groups: list[Group]
    file: Path
    lines: list[int]  # of each candidate, through all the groups

    def samples(self) -> list[Sample]:
        return [Sample(group.prompt_ids, one.completion) for group in self.groups for one in group.candidates]


@dataclass(frozen=True)
class Segments:
    """One segment of each of a step's answers that is long enough to have it."""

    samples: list[Sample]  # the prompt of each ends with its answer so far
    seeds: list[int]
    file: Path
    lines: list[int]


class AnswerReader:
    def __init__(self, config: Config, run: RunFolder, tokens: Tokens, vocabulary: int) -> None:
        self._run, self._tokens, self._vocabulary = run, tokens, vocabulary
        self._seed, self._segment_tokens = config.seed or 0, config.rollout.schedule.segment_tokens
        self._samples = config.eval.samples or 0
        self._stop_ids, self._longest = set(tokens.stop_ids), config.rollout.max_new_tokens

    def rollouts(self, step: int) -> Answers:
        path, groups, lines = self._run.rollouts(step), [], []
        rows = list(read_rows(path, GroupRow))
        count = sum(len(row.completions) for _, row in rows)
        stored = iter(read_tokens(self._run.rollout_tokens(step), count, with_logprobs=True))
        for line, row in rows:
            candidates = [
                self._candidate(*next(stored), text, verdict, path, line)
                for text, verdict in zip(row.completions, row.verdicts, strict=True)
            ]
            if [len(one.completion.token_ids) for one in candidates] != row.lengths:
                raise FalseText("The answers have other lengths than their token ids.", path, line)
            prompt = self._tokens.prompt_ids(row.question)
            groups.append(
                Group(row.draw, row.problem, prompt, row.weights_version, candidates, row.chosen, row.advantages)
            )
            lines += [line] * len(candidates)
        return Answers(groups, path, lines)

    def segments(self, step: int, segment: int) -> Segments:
        answers = self.rollouts(step)
        start, stop = segment * self._segment_tokens, (segment + 1) * self._segment_tokens
        places = [(group, number) for group in answers.groups for number in range(len(group.candidates))]
        found = Segments([], [], answers.file, [])
        for (group, number), line in zip(places, answers.lines, strict=True):
            whole = group.candidates[number].completion
            if ids := whole.token_ids[start:stop]:
                own = Completion(ids, whole.logprobs[start:stop], finished=ids[-1] in self._stop_ids)
                found.samples.append(Sample(group.prompt_ids + whole.token_ids[:start], own))
                found.seeds.append(segment_seed(derive_seed(self._seed, step, group.draw, number), segment))
                found.lines.append(line)
        return found

    def evaluation(self, step: int) -> Answers:
        path, groups = self._run.evaluation(step), []
        rows = list(read_rows(path, EvalRow))
        stored = read_tokens(self._run.evaluation_tokens(step), len(rows), with_logprobs=bool(self._samples))
        for draw, ((line, row), tokens) in enumerate(zip(rows, stored, strict=True)):
            answer = self._candidate(*tokens, row.completion, row.verdict, path, line)
            groups.append(Group(draw, row.problem, self._tokens.prompt_ids(row.question), step, [answer]))
        return Answers(groups, path, [line for line, _ in rows])

    def sampled_evaluation(self, step: int) -> Segments:
        """Each answer was made whole."""
        answers = self.evaluation(step)
        places = (divmod(row, self._samples) for row in range(len(answers.lines)))
        seeds = [derive_seed(self._seed, evaluation_step(step), draw, number) for draw, number in places]
        return Segments(answers.samples(), seeds, answers.file, answers.lines)

    def _candidate(
        self, ids: list[int], logprobs: list[float], text: str, verdict: Verdict, path: Path, line: int
    ) -> Candidate:
        if max(ids) >= self._vocabulary or self._tokens.decode(ids) != text:
            raise FalseText("An answer's text is not what its token ids decode to.", path, line)
        finished = ids[-1] in self._stop_ids
        ends_in_time = len(ids) <= self._longest if finished else len(ids) == self._longest
        if not (
            ends_in_time and self._stop_ids.isdisjoint(ids[:-1]) and finished == (verdict is not Verdict.TRUNCATED)
        ):
            raise FalseText("An answer does not end at its first stop token, or at the longest length.", path, line)
        return Candidate(Completion(ids, logprobs, finished), text, verdict)
