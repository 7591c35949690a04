"""Read the tool calls in a model's turn, with Transformers' response parser."""

import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import parse_response

from reasoning_grpo.records import ToolCall

MALFORMED = ToolCall("", "")
# Many models write their calls as one of these does, and do not say so.
COMMON_FORMATS = ("qwen2", "qwen3_5")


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
