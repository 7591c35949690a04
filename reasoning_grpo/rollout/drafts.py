"""The first rank's account of the groups that are being generated. It joins their segments and selects from them."""

from collections.abc import Sequence
from dataclasses import replace

from reasoning_grpo.algorithm.advantages import group_advantages
from reasoning_grpo.algorithm.seeds import derive_seed
from reasoning_grpo.algorithm.selection import select_candidates
from reasoning_grpo.config import Config
from reasoning_grpo.records import Candidate, Completion, Draft, Group, Problem
from reasoning_grpo.rollout.environment import Environment
from reasoning_grpo.rollout.sampler import Unfinished

NOT_BEGUN = Completion([], [], finished=False)


def begin_drafts(step: int, problems: Sequence[Problem], environment: Environment, answers: int) -> list[Draft]:
    return [
        Draft(step, Group(draw, problem, environment.prompt_ids(problem), weights_version=0), [NOT_BEGUN] * answers)
        for draw, problem in enumerate(problems)
    ]


def unfinished_answers(drafts: Sequence[Draft], seed: int) -> list[Unfinished]:
    unfinished = []
    for draft in drafts:
        group = draft.group
        for number, answer in enumerate(draft.answers, len(group.candidates)):
            if isinstance(answer, Completion):
                own_seed, segment = derive_seed(seed, draft.step, group.draw, number), len(answer.versions)
                unfinished.append(Unfinished(group.problem, group.prompt_ids, own_seed, answer.token_ids, segment))
    return unfinished


def add_segments(drafts: Sequence[Draft], segments: Sequence[Completion | Candidate]) -> list[Group]:
    """They come in the order of `unfinished_answers`. Returns the groups whose last answers have just ended."""
    arriving, ended = iter(segments), []
    for draft in drafts:
        draft.answers = [_joined(one, next(arriving)) if isinstance(one, Completion) else one for one in draft.answers]
        graded = [one for one in draft.answers if isinstance(one, Candidate)]
        if graded and len(graded) == len(draft.answers):
            draft.answers = []
            draft.group.candidates += graded
            draft.group.weights_version = graded[0].completion.versions[0][0]
            ended.append(draft.group)
    return ended


def select(group: Group, config: Config) -> None:
    """Choose the candidates to train on, if an acceptable subset exists."""
    selection, loss, rewards = config.selection, config.loss, group.rewards
    if chosen := select_candidates(rewards, selection.group_size, selection.strategy, selection.bounds):
        group.chosen = chosen
        group.advantages = group_advantages([rewards[index] for index in chosen], loss.baseline, loss.normalize)
        group.rescued = select_candidates(rewards, selection.group_size, "first", selection.bounds) is None


def top_up(drafts: Sequence[Draft], config: Config) -> list[Draft]:
    """Begin more answers for each group that has no acceptable subset yet, and may have more. Returns those."""
    selection = config.selection
    lacking = [one for one in drafts if not one.group.chosen and len(one.group.candidates) < selection.candidates]
    for draft in lacking:
        draft.answers = [NOT_BEGUN] * min(selection.at_a_time, selection.candidates - len(draft.group.candidates))
    return lacking


def _joined(so_far: Completion, segment: Completion | Candidate) -> Completion | Candidate:
    """It extends the lists of `so_far` in place. With long answers, copies would keep the first rank busy."""
    if not so_far.token_ids:
        return segment
    new = segment.completion if isinstance(segment, Candidate) else segment
    so_far.token_ids.extend(new.token_ids)
    so_far.logprobs.extend(new.logprobs)
    whole = Completion(so_far.token_ids, so_far.logprobs, new.finished, so_far.versions + new.versions)
    return replace(segment, completion=whole) if isinstance(segment, Candidate) else whole
