"""Continue a transcript after the model's turn: read its tool calls, and give the replies their tokens.

Earlier tokens are never rendered or encoded again. What the chat template puts after a turn is found in a short
conversation of placeholders, so a template that rewrites earlier turns, as Qwen3's does, cannot change the context.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import parse_response

from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.tokens import Tokens
from reasoning_grpo.records import Message, ToolCall

TURN, REPLY = "PLACEHOLDER-OF-A-TURN", "PLACEHOLDER-OF-A-REPLY"
OPENING: list[Message] = [{"role": "user", "content": "?"}]
MALFORMED = ToolCall("", "")
# Many models write their calls as one of these does, and do not say so.
COMMON_FORMATS = ("qwen2", "qwen3_5")


class ReplyFormat:
    """Building one refuses a chat template that cannot serve an episode."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._stops = {text: token for token in tokens.stop_ids if (text := tokens.decode([token], special=True))}
        self._encoded = lru_cache(2**10)(self._encode)
        if tokens.is_chat:
            self._prompt = tokens.render(OPENING)
            if tokens.tools:
                self._response_template = self._find_response_template()
            self._require_continuable()

    def calls(self, token_ids: list[int]) -> list[ToolCall]:
        """Return the tool calls in one turn of the model."""
        if not self._tokens.tools:
            return []
        text = self._tokens.decode(token_ids, special=True)
        return parse_calls(text, self._prompt, self._response_template, self._tokens.tools)

    def reply_ids(self, stop_id: int, calls: Sequence[ToolCall], replies: Sequence[str]) -> list[int]:
        """Return the tokens that follow a turn which ended in `stop_id`, up to the start of the model's next."""
        # Only a known name goes into the template, since the model may have written anything.
        known = [tool["function"]["name"] for tool in self._tokens.tools]
        names = tuple(call.name if call.name in known else known[0] for call in calls[: len(replies)])
        ids = self._encoded(names, tuple(replies))
        return ids[1:] if self._tokens.is_chat and ids[0] == stop_id else ids[:]

    def _encode(self, names: tuple[str, ...], replies: tuple[str, ...]) -> list[int]:
        quoted = list(map(self._tokens.quoted, replies))
        if not self._tokens.is_chat:
            return self._tokens.encode_quoted("".join(quoted))
        return self._tokens.encode_quoted(self._after_last_turn(_exchange(names, quoted)))

    def _after_last_turn(self, exchanges: list[Message]) -> str:
        """Return the template's text from the stop token that closes the model's last turn, or "" if none does."""
        text = self._tokens.render([*OPENING, *exchanges])
        turns = sum(message["role"] == "assistant" for message in exchanges)
        after = text.split(TURN, turns)[-1] if text.count(TURN) >= turns else ""
        return after[min((after.index(stop) for stop in self._stops if stop in after), default=len(after)) :]

    def _require_continuable(self) -> None:
        exchange = _exchange([tool["function"]["name"] for tool in self._tokens.tools[:1]], [REPLY])
        first = self._after_last_turn(exchange)
        if first.count(REPLY) != 1:
            raise self._refusal("cannot be continued: it drops a reply, or ends the model's turn with no stop token")
        if self._after_last_turn(exchange * 2) != first:
            raise self._refusal("cannot be continued: the text around a reply depends on the earlier turns")

    def _find_response_template(self) -> dict[str, Any]:
        """Choose the format that reads a call back as the chat template writes it."""
        tokens, names = self._tokens, [tool["function"]["name"] for tool in self._tokens.tools]
        if self._prompt == tokens.render(OPENING, with_tools=False):
            raise self._refusal("has no tools", "Exchange plain text through a method `respond`, or use another model.")
        # A prompt may end in <think>, which a past turn lacks. So the turn begins at the first token that differs.
        whole = tokens.encode_quoted(tokens.render([*OPENING, *_exchange(names[:1], [REPLY])]))
        shared = takewhile(bool, map(eq, whole, tokens.encode_quoted(self._prompt)))
        turn = tokens.decode(whole[sum(shared) :], special=True).partition(REPLY)[0]
        for template in response_templates(tokens.tokenizer, tokens.model_type):
            if parse_calls(turn, "", template, tokens.tools) == [ToolCall(names[0], json.dumps({"text": TURN}))]:
                return template
        raise self._refusal(
            "writes tool calls in a format that Transformers cannot parse",
            "Give its tokenizer a `response_template`, or exchange plain text through a method `respond`.",
        )

    def _refusal(self, cause: str, fix: str = "Use another model, or set prompt.chat=false.") -> BadInput:
        cause = f"environment.name: the chat template in {self._tokens.template_file} {cause}."
        return BadInput(cause, fix, key="environment.name")


def _exchange(names: Sequence[str], replies: Sequence[str]) -> list[Message]:
    """Return a turn that calls the tools of these names, or else holds plain text, and then its replies."""
    if not names:
        return [{"role": "assistant", "content": TURN}, {"role": "user", "content": replies[0]}]
    calls = [
        {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": {}}}
        for number, name in enumerate(names)
    ]
    results = [
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": reply}
        for name, call, reply in zip(names, calls, replies, strict=True)
    ]
    calls[-1]["function"] = {"name": names[-1], "arguments": {"text": TURN}}  # some templates drop a call's content
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def response_templates(tokenizer: Any, model_type: str) -> Iterator[dict[str, Any]]:
    """Yield the formats in which this model may write its calls: its own first, and then those of Transformers."""
    from transformers.cli.serving.utils import get_response_template  # slow to import

    for kind in (model_type, *COMMON_FORMATS):
        if template := get_response_template(tokenizer, SimpleNamespace(config=SimpleNamespace(model_type=kind))):
            yield template


def parse_calls(text: str, prompt: str, template: dict[str, Any], tools: list[dict[str, Any]]) -> list[ToolCall]:
    """Return the calls in a turn that follows this prompt. A turn that cannot be parsed makes one malformed call."""
    try:
        calls = parse_response(text, template, prefix=prompt, tools=tools).get("tool_calls") or []
        return [_call(call["function"]) for call in calls]
    except Exception:  # the text is the model's, and each of the parser's libraries raises its own errors
        return [MALFORMED]


def _call(function: Any) -> ToolCall:
    if not isinstance(function, dict):
        return MALFORMED
    name, arguments = function.get("name"), function.get("arguments", {})
    if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        return MALFORMED
    return ToolCall(name, json.dumps(arguments))
