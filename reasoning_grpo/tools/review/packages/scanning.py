"""Find the lines of a submitter's notes, scripts and source that hold a credential.

A line counts if it has a token in a well-known form, or gives a literal value to a name such as `password`.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import PurePath

from reasoning_grpo.config.secrets import is_literal, is_secret_variable, known_forms, looks_random
from reasoning_grpo.output.source import SUFFIXES

NO_SECRET = "pragma: allowlist secret"  # the mark that other scanners know too
MIN_VALUE_LENGTH = 4
MAX_CONTROL_SHARE = 0.02  # of a text's characters. Compressed data has about 0.1.

_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a]")
_NAME = re.compile(r"(?<![\w-])[\w-]{0,60}?(?:pass|pwd|secret|credential|key|token|auth|cookie|sig)[\w-]*+", re.I)
_VALUE = re.compile(
    r"""
    \\?["']?\]{0,2}                                                     # the end of a quoted name
    (?:
        (?P<assigns>[ \t]*(?::[ ]*[\w| \[\]]{1,30}[ ]=|:=|=>|:-|=(?!=)|:|\n\s*value:|>)[ \t]*)
        (?P<wraps>[(\\|>-]*\n\s*)?                                      # the value may be on the next line
      | ,\s*(?:default=)?(?=["']) | [ \t]+(?:is[ ]|\\\n\s*)?                    # as in a command line
    )
    (?:[bfr]?\\?(?P<quote>["'])(?P<quoted>[^"'\n]{0,500}?)\\?(?P=quote) | ["']?(?P<bare>[^\s"'`,;&<)}\\]++))
    (?P<goes_on>[ ]+[A-Za-z]|[,)])?
    """,
    re.VERBOSE,
)
# Code has many keys and tokens that are no secret. These names leave no doubt.
_CERTAIN_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|_pwd|_pass|(api|access|private|secret|auth|license|account)_?(key|token))$"
)
_PUBLIC_NAME = re.compile(r"(cache|hash|public|pub|sort)_?key$|(sha\d*|hash|digest|id|name|file|path)$")
_EXPRESSION = re.compile(
    r"(self|cls|os|args|config|cfg|options|settings)\.|0x\w{1,16}$|([A-Z]+[a-z]{2,}){4,}$|.*([(\[]|:$)"
)
_LOGINS = re.compile(
    r"""
    (?: \b(?:wandb|huggingface-cli)[ ]+login(?:[ ]+--\S+)*[ ]+(?=\w{20})
      | \b(?:(?:docker|podman)[ ]+login|sshpass)\b[^\n]{0,200}?[ ]-p[ ]*
      | \b(?:curl|wget)\b[^\n]{0,200}?[ ](?:-u|--user)[ ]*["']?[^\s:]+:
      | \bmachine[ ]+\S+\s+login[ ]+\S+\s+password[ ]+
      | \b(?i:authorization)["']?:[ ]*["']?(?:Basic|Bearer|Token)[ ]+(?=[\w+/=.-]{12})
    )["']?([^\s"'`]+)
    """,
    re.VERBOSE,
)


def text_of(content: bytes) -> str:
    """Decode a file far enough to search it, with any line ends.

    Without its zero bytes, ASCII reads the same in UTF-16 and UTF-32 as in UTF-8 and the 8-bit encodings.
    """
    has_mark = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16", "replace") if has_mark else ""
    if text.count("\n") < content.count(b"\n") / 2 or not text:  # also for UTF-8 that was appended to UTF-16
        text = content.decode("utf-8", "replace")
    return re.sub(r"\r\n?", "\n", text.replace("\0", ""))


def secret_lines(name: str, content: bytes, only_known_forms: bool = False) -> list[int]:
    """Return the numbers of the lines that seem to hold a secret, apart from those that are marked as none."""
    text = text_of(content)
    spans = list(known_forms(text))
    is_binary = len(_CONTROL.findall(text[: 2**16])) > MAX_CONTROL_SHARE * len(text[: 2**16])
    if not (only_known_forms or is_binary):
        spans += _named_secrets(text, is_code=PurePath(name).suffix in SUFFIXES)
        spans += (login.span() for login in _LOGINS.finditer(text) if is_literal(login[1]))
    lines, found = text.split("\n"), set()
    for start, end in spans:
        first, last = text.count("\n", 0, start), text.count("\n", 0, end)
        if not any(NO_SECRET in line for line in lines[first : last + 1]):
            found.add(last + 1)
    return sorted(found)


def _named_secrets(text: str, is_code: bool) -> Iterator[tuple[int, int]]:
    for name in _NAME.finditer(text):
        if (given := _VALUE.match(text, name.end())) and _is_secret(name[0], given, is_code):
            yield name.start(), given.end()


def _is_secret(name: str, given: re.Match[str], is_code: bool) -> bool:
    """Judge the value that follows a name. The less certain the name and the syntax, the more random it must look."""
    value, plain_name = given["quoted"] or given["bare"] or "", name.lower().replace("-", "_")
    if not is_secret_variable(name) or plain_name.startswith("__no_") or _PUBLIC_NAME.search(plain_name):
        return False
    if len(value) < MIN_VALUE_LENGTH or not is_literal(value) or value.lower().replace("-", "_") in plain_name:
        return False
    if given["bare"] and _EXPRESSION.match(value):
        return False
    is_flag, is_variable = name.startswith("--"), name.isupper() and "_" in name
    is_assigned = is_flag or bool(given["assigns"] and (given["quote"] or not given["wraps"]))
    is_certain = bool(_CERTAIN_NAME.search(plain_name)) or (
        not is_code and (is_variable or is_flag) and plain_name.endswith("_token") and not value.isdigit()
    )
    if looks_random(value):
        return is_certain or is_assigned or "_" in name
    if not is_certain:
        return False
    is_shell_assignment = name.isupper() and given["assigns"] == "="
    if given["bare"] and not is_shell_assignment:
        is_word = re.fullmatch(r"[A-Za-z_]+[.!?]?", value)
        is_identifier = re.fullmatch(r"[A-Za-z_][\w.]*|[*&|].*|.*(::|->).*", value)
        if (is_word and given["goes_on"]) or (is_code and is_identifier and not is_flag):  # prose, or an expression
            return False
    return is_assigned or bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))
