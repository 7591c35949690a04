"""Keep credentials out of everything that a run records.

A config is logged, stored, sent to trackers and packaged, so it may never hold a secret. An engine's or a trainer's
option names one instead, as `env:NAME`. Only they get the variable's value, and `redact` removes it from all output.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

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
_KNOWN_FORMS = re.compile(r"\bBearer +\S+|\b(hf_|ghp_|github_pat_|sk-)[\w-]{20,}|\bAKIA[A-Z0-9]{16}|PRIVATE KEY---")


def is_secret_name(name: str) -> bool:
    name = name.lower().replace("-", "_")
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY_TOKEN.search(name)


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
            is_recognized = _URL_CREDENTIALS.search(text) or _KNOWN_FORMS.search(text)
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
        if (is_secret_name(name) or _QUALIFIED_VARIABLE.search(name.upper())) and len(value) >= MIN_SECRET_LENGTH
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
    return sorted(texts, key=len, reverse=True)


def redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return _URL_CREDENTIALS.sub(REDACTED, text)


def redacted_stream(chunks: Iterable[bytes], secrets: list[str]) -> Iterator[bytes]:
    """Redact output as it arrives. An ending that could be the start of a secret waits for the next chunk."""
    secrets = [os.fsencode(secret).decode("latin-1") for secret in secrets]  # one character per byte
    starts = {secret[:length] for secret in secrets for length in range(1, len(secret))}
    held = ""
    for chunk in chunks:
        text = redact(held + chunk.decode("latin-1"), secrets)
        held = max(filter(text.endswith, starts), key=len, default="")
        yield text.removesuffix(held).encode("latin-1")
    yield held.encode("latin-1")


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
