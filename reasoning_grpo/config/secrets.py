"""Keep credentials out of everything that a run records.

A config is logged, stored, sent to trackers and packaged, so it may never hold a secret. An engine's or a trainer's
option names one instead, as `env:NAME`. Only they get the variable's value, and `redact` removes it from all output.
"""

import html
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import yaml

from reasoning_grpo.config.schema import OPTION_KEYS, SystemConfig
from reasoning_grpo.errors import BadInput

REDACTED = "***"
REFERENCE = re.compile(r"env:([A-Za-z_]\w*)")
# A shorter value would be found in innocent text. One that the user references is known to be a secret.
MIN_SECRET_LENGTH, MIN_REFERENCED_LENGTH = 8, 4

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|apikey|(token|key|_pwd|(^|_)(pass|auth|sig)|authorization|cookie)$"
)
_QUALIFIED_VARIABLE = re.compile(r"(^|_)(TOKEN|(API|ACCESS|PRIVATE)_?KEY)_(?!(FILE|PATH|URL)$)")  # GITHUB_TOKEN_RO
_VOCABULARY_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|first|last|think|image|per)_token$")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/?#\s]+(?=@)")
# As in a URL's query or in a header.
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]+)(?:=|["']?: *)["']?([^\s&;,?"']+)""")
_KNOWN_FORMS = re.compile(
    r"""
    (?:(?<![A-Za-z0-9_])|(?<=\\n))
    (?: (?:hf|api_org|gh[pousr]|npm|[rs]k_live|gsk)_[A-Za-z0-9]{20}
      | (?:github_pat|wandb_v1|dckr_pat)_[\w-]{20}
      | (?:sk|nvapi|xai)-[\w-]{0,200}?[A-Za-z0-9]{16}
      | (?:glpat-|pypi-AgE|ya29\.|AIza)[\w-]{20}
      | xox[abprs]-\d+-[\w-]{10}
      | hooks\.slack\.com/services/\w+/\w+/\w{20}
      | A[KS]IA[A-Z0-9]{16}\b
      | eyJ[\w-]{10,500}\.eyJ[\w-]{10,5000}\.[\w-]{10}
      | BEGIN[ A-Z0-9]{1,30}PRIVATE[ ]KEY | PuTTY-User-Key-File-\d
      | Bearer[ ]+(?=[\w.+/=-]{8})(?![A-Z_\d]+_[A-Z_\d]+\b)(?:[\w.+/=-]{0,200}\d|[A-Za-z]{20})
    )
    """,
    re.VERBOSE,
)
_STANDS_FOR_A_VALUE = re.compile(
    r"""
    [$<{%\[(`~/…] | \.\.?[./] | env: | \w+:// | .*(?:\$[{(]|\{\w*\}|\.\.\.|…)    # a reference, a path or a template
    | [A-Z]+(?:_[A-Z\d]+)*$                                                     # the name of a variable
    | (?i: your | .*[_-]here$ | [x*]{1,16}$ | \*+$ | [\d.]+\.\d+$
         | (?:none|null|true|false|empty|unused|dummy|redacted|required|optional|string|changeme|placeholder)\.?$ )
    """,
    re.VERBOSE,
)
# The ways in which a program may print a value.
_ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'{text}"')[1:-2],  # within a longer text, where a single quote is escaped too
    lambda text: ascii(text)[1:-1],
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("'", "''"),  # YAML
    lambda text: yaml.safe_dump(text, default_style='"', width=2**30).strip()[1:-1],
    lambda text: shlex.quote(text).strip("'"),
    lambda text: text.replace("'", r"'\''"),  # a shell's trace
    lambda text: quote(os.fsencode(text)),
    lambda text: quote(os.fsencode(text), safe=""),
    lambda text: quote_plus(os.fsencode(text)),
    html.escape,
    re.escape,
)


def is_secret_name(name: str) -> bool:
    name = name.lower().replace("-", "_")
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY_TOKEN.search(name)


def is_secret_variable(name: str) -> bool:
    return is_secret_name(name) or bool(_QUALIFIED_VARIABLE.search(name.upper()))


def is_literal(value: str) -> bool:
    """Tell a value from what stands for one, such as $MY_KEY, <password> or YOUR_TOKEN."""
    return not _STANDS_FOR_A_VALUE.match(value)


def looks_random(value: str) -> bool:
    """Test whether some part of a value is no word, such as 3f9a2c7e."""
    parts = re.findall(r"[A-Za-z0-9]{8,}", value)
    return any(len(part) >= 32 or (re.search(r"\d[A-Za-z]", part) and re.search(r"\d\D*\d", part)) for part in parts)


def known_forms(text: str) -> Iterator[tuple[int, int]]:
    """Yield the places of well-known kinds of token, and of credentials in URLs. A user's name alone is none."""
    yield from (found.span() for found in _KNOWN_FORMS.finditer(text))
    for found in _URL_CREDENTIALS.finditer(text):
        user, _, password = found[0].partition(":")
        is_token = is_literal(user) and looks_random(user) and not text.endswith("ssh://", 0, found.start())
        if is_token or (password and is_literal(password)):
            yield found.span()


def keys_with_secrets(values: Mapping[str, Any]) -> list[str]:
    """Return the dotted names of the config values that hold a credential, such as system.engine_options.api_key."""
    known = environment_secrets().values()
    found = []
    for key, value in values.items():
        is_option = key.startswith(OPTION_KEYS)
        for name, leaf in _leaves(key, value):
            text = str(leaf)
            if isinstance(leaf, bool) or leaf in (None, "") or (is_option and REFERENCE.fullmatch(text)):
                continue
            is_recognized = any(known_forms(text))
            # A prompt may well say "Key: ...", so names are searched only in options and URLs.
            names = name.split(".")[2:] if is_option else []
            if is_option or "://" in text:
                names += [label for label, _ in _NAMED_VALUE.findall(text)]
                names += re.findall(r"--([\w-]+) +\S", text)
            if is_recognized or any(map(is_secret_name, names)) or any(secret in text for secret in known):
                found.append(name)
    return list(dict.fromkeys(found))


def require_no_secrets(values: Mapping[str, Any]) -> None:
    if names := keys_with_secrets(values):
        if names[0].startswith(OPTION_KEYS):
            fix = "Put the whole value in an environment variable, and give env:VARIABLE in its place."
        else:
            fix = "Leave the credential out. If it is none, unset the environment variable that has the same value."
        raise BadInput(f"{names[0]} seems to hold a secret, and a run records its whole config.", fix, key=names[0])


def with_secrets(system: SystemConfig, options: str) -> SystemConfig:
    """Replace each `env:NAME` in the field `engine_options` or `trainer_options` by the text of that variable."""
    return system.model_copy(update={options: _resolved(getattr(system, options), f"system.{options}")})


def _resolved(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _resolved(item, key) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, key) for item in value]
    if isinstance(value, str) and (reference := REFERENCE.fullmatch(value)):
        if reference[1] not in os.environ:
            cause = f"{key} refers to {value}, but {reference[1]} is not set."
            raise BadInput(cause, "Export it on every node.", key=key)
        return os.environ[reference[1]]
    return value


def environment_secrets() -> dict[str, str]:
    """Return the environment variables whose names mark them as credentials."""
    return {
        name: value
        for name, value in os.environ.items()
        if is_secret_variable(name) and len(value) >= MIN_SECRET_LENGTH
    }


def secret_texts(system: SystemConfig) -> list[str]:
    """Return the texts that no output may show, longest first."""
    references = (
        REFERENCE.fullmatch(str(leaf)) for _, leaf in _leaves("", [system.engine_options, system.trainer_options])
    )
    texts = set(environment_secrets().values())
    for value in (os.environ.get(reference[1], "") for reference in references if reference):
        # An engine may print a URL or a header in another form, or in parts.
        parts = [value, value.rpartition(" ")[2], *(text for _, text in _NAMED_VALUE.findall(value) if "/" not in text)]
        parts += [credentials.rpartition(":")[2] for credentials in _URL_CREDENTIALS.findall(value)]
        texts |= {form for part in parts for form in (part, unquote(part)) if len(form) >= MIN_REFERENCED_LENGTH}
    # A message may show only one line of a value, and may quote another message that escaped it.
    texts |= {line for text in texts for line in text.splitlines() if len(line) >= MIN_SECRET_LENGTH}
    for _ in range(2):
        texts |= {escape(text) for text in texts for escape in _ESCAPES}
    return sorted(texts, key=len, reverse=True)


def redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _URL_CREDENTIALS.sub(REDACTED, text)


def redacted_stream(chunks: Iterable[bytes], secrets: list[str]) -> Iterator[bytes]:
    """Redact output as it arrives. An ending that could be the start of a secret waits for the next chunk."""
    secrets = [os.fsencode(secret).decode("latin-1") for secret in secrets]  # one character per byte
    held = ""
    for chunk in chunks:
        text = redact(held + chunk.decode("latin-1"), secrets)
        held = max((_begun(secret, text) for secret in secrets), key=len, default="")
        yield text.removesuffix(held).encode("latin-1")
    yield held.encode("latin-1")


def _begun(secret: str, text: str) -> str:
    """Return the longest ending of `text` with which `secret` starts."""
    start = text.find(secret[0], -len(secret))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[0], start + 1)
    return text[start:] if start >= 0 else ""


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for part, item in value.items():
            yield from _leaves(f"{name}.{part}", item)
    elif isinstance(value, list | tuple):
        label = ""
        for item in value:  # as in a command line or a header's pair, an item may name the next
            yield from _leaves(f"{name}.{label}" if is_secret_name(label) else name, item)
            label = item.lstrip("-") if isinstance(item, str) and re.fullmatch(r"[\w-]+", item) else ""
    else:
        yield name, value
