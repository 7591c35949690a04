"""Connect episodes to the class that environment.name names: tokens become text and tool calls, and replies tokens."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from reasoning_grpo.config import Config
from reasoning_grpo.environments.classes import DETERMINISM, has_custom_reward, import_environment
from reasoning_grpo.environments.playing import Play, Played
from reasoning_grpo.environments.pool import EnvironmentPool
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.replies import ReplyFormat
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Problem, Sample, Status, Verdict
from reasoning_grpo.rollout.episodes import ReplyIds

REPEATED_EPISODES = 8  # the first that end are played twice, to find an environment that is not deterministic


class EnvironmentResponder:
    """Implements `Responder`. The ranks of a tensor-parallel engine, `peers`, all take the replies of the first."""

    def __init__(self, config: Config, tokens: Tokens, pool: EnvironmentPool, peers: Any = None) -> None:
        assert config.environment.name
        self._config, self._tokens, self._pool, self._peers = config, tokens, pool, peers
        self._class, self.format = import_environment(config.environment.name), ReplyFormat(tokens)
        self._plays_here = peers is None or dist.get_rank(peers) == 0
        self._sent: dict[int, Sample] = {}
        self._confirmed: set[int] = set()  # episodes whose prompt has been compared with their own `reset`
        self._to_repeat: list[tuple[Play, Played]] | None = []
        self._has_warned = False

    def prompts(self, problems: Sequence[Problem]) -> list[list[int]]:
        plays = [Play(number, problem, []) for number, problem in enumerate(problems)]
        return list(map(self._prompt_ids, problems, self._pool.results(plays)))

    def turn_end(self, sample: Sample) -> int:
        return self._config.rollout.max_new_tokens

    def send(self, episodes: dict[int, Sample]) -> None:
        for sample in episodes.values():
            turn, token_ids = sample.turns[-1], sample.last_turn_ids
            turn.text, turn.calls = self._tokens.decode(token_ids), self.format.calls(token_ids)
        self._sent |= episodes
        if self._plays_here:
            self._pool.send([self._play(episode, sample) for episode, sample in episodes.items()])

    def receive(self, seconds: float, enough: float) -> dict[int, ReplyIds]:
        results = [self._pool.receive(seconds, enough)]
        if self._peers is not None:
            dist.broadcast_object_list(results, group=self._peers, group_src=0)
        return {episode: self._take(episode, played) for episode, played in sorted(results[0].items())}

    def forget(self) -> None:
        self._pool.forget()
        self._confirmed.clear()
        if self._to_repeat and self._plays_here:
            plays, results = zip(*self._to_repeat, strict=True)
            self._to_repeat = None
            if self._pool.any_differs(plays, results):
                cause = f"the environment {self._class.name} is not deterministic, so this run cannot be reviewed."
                print(f"Warning: {cause} {DETERMINISM}", file=sys.stderr)

    def _play(self, episode: int, sample: Sample) -> Play:
        is_last = len(sample.turns) == self._config.environment.max_turns
        return Play(episode, sample.problem, sample.turns, is_last)

    def _prompt_ids(self, problem: Problem, played: Played) -> list[int]:
        """Add the text that `reset` returned. If the prompt is then too long, leave it out and fail the play."""
        prompt_ids = self._tokens.prompt_ids(problem.question, played.observation)
        if len(prompt_ids) <= self._config.data.max_prompt_tokens:
            return prompt_ids
        played.failure = Verdict.FAULT
        played.cause = (
            f"With the text from `reset`, a prompt has {len(prompt_ids)} tokens, past data.max_prompt_tokens."
        )
        return self._tokens.prompt_ids(problem.question)

    def _take(self, episode: int, played: Played) -> ReplyIds:
        sample, settings = self._sent.pop(episode), self._config.verifier
        turn = sample.turns[-1]
        if not played.failure:
            self._require_same_episode(episode, sample, played)
        if played.failure:
            self._warn_once(played.cause)
            turn.errors = 1
            _grade(sample, played.failure, failure_reward(self._config))
            return None

        turn.replies, turn.errors = played.outcomes[-1]
        if turn.replies:
            return self.format.reply_ids(sample.completion.token_ids[-1], turn.calls, turn.replies)
        if played.reward is not None:
            _grade(sample, Verdict.CORRECT if played.reward >= settings.solved_at else Verdict.WRONG, played.reward)
        if self._to_repeat is not None and len(self._to_repeat) < REPEATED_EPISODES:
            self._to_repeat.append((self._play(episode, sample), played))
        return None

    def _require_same_episode(self, episode: int, sample: Sample, played: Played) -> None:
        """Stop if the instance is in another episode than the transcript. It was reset, or rebuilt, on its own."""
        if episode not in self._confirmed and self._prompt_ids(sample.problem, played) != sample.prompt_ids:
            if sample.prompt_ids == self._tokens.prompt_ids(sample.problem.question):
                played.failure, played.cause = Verdict.FAULT, "`reset` gave no text when the prompt was made."
                return
            cause = "`reset` returned two different texts for one row"
        elif played.outcomes[:-1] != [(turn.replies, turn.errors) for turn in sample.turns[:-1]]:
            cause = "it gave other replies when an episode's earlier turns were played again"
        else:
            self._confirmed.add(episode)
            return
        cause = f"environment.name: {self._class.name} is not deterministic: {cause}."
        raise BadInput(cause, DETERMINISM, key="environment.name")

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            print(
                f"Warning: {self._class.name} failed, and further failures are only counted.\n{cause}", file=sys.stderr
            )


@contextmanager
def open_responder(config: Config, tokens: Tokens, peers: Any = None) -> Iterator[EnvironmentResponder | None]:
    """Start the processes of the environment, if the config names one."""
    if not (name := config.environment.name):
        yield None
        return
    with EnvironmentPool(name, config.system.verifier_workers, config.environment.turn_seconds) as pool:
        yield EnvironmentResponder(config, tokens, pool, peers)


def failure_reward(config: Config) -> float:
    """Return the reward of a completion that was truncated, or whose grading failed."""
    return config.verifier.failure_reward if has_custom_reward(config.verifier.reward, config.environment.name) else 0.0


def _grade(sample: Sample, verdict: Verdict, reward: float) -> None:
    sample.text, sample.verdict, sample.reward, sample.status = sample.turns[-1].text, verdict, reward, Status.GRADED
