"""Hold an episode's token ids to its recorded turns, and cut it at the bounds of a segment."""

from collections.abc import Sequence
from dataclasses import replace

from reasoning_grpo.models.replies import ReplyFormat
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Completion, Sample, Turn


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
