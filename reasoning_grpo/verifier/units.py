"""Split an answer into its value and its unit."""

import re
import string

from reasoning_grpo.verifier.notation import unwrap

_SPELLINGS = {
    "%": r"\% percent",
    "degree": r"^\circ deg",
    "dollar": r"$ \$ usd",
    "euro": "€ eur",
    "pound": "£ lb",
    "yen": "¥",
    "rupee": "₹",
    "cent": "¢",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "inch": "in inches",
    "foot": "ft feet",
    "yard": "yd",
    "mile": "mi",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "ounce": "oz",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "s": "sec second",
    "minute": "min",
    "h": "hr hour",
    "day": "",
    "mph": "",
}
UNIT_NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}

# Words that change a value or hedge on it. Since contract 5, words.py also keeps every word that it does not know.
_ALTERS_VALUE = re.compile(
    r"""(?:or|and|nor|not|no|never|maybe|perhaps|possibly|probably|either|if|unless|except|but|is|isnt|to
    |wrong|incorrect|false|about|approx\w*|roughly|nearly|almost|ish|more|less|fewer|least|most|over|under
    |above|below|plus|minus|negative|times\ \w+|divided|mod|modulo|base|squared|cubed|doubled|halved|twice
    |factorial|root|sqrt|power|repeating|recurring|pi|sin|cos|tan|log|ln|infinity|zero|one|two|three|four
    |five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty
    |half|halves|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|dozen|hundred|thousand|[a-z]+illion
    |lakh|crore|hundredth|thousandth|[a-z]+illionth|bn|mn|mln|bln|tn|mil|grand|sint|sinh|cosh|tanh
    |(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?[xyz]
    |(?:log|ln|exp|sqrt)[a-z]|(?:arc)(?:sin|cos|tan)|cot|csc|exp)s?\b""",
    re.VERBOSE,
)
_CURRENCY = re.compile(r"([-+]?) ?(\\\$|[$€£¥₹]) ?(.+)")
_SUFFIX = re.compile(
    r"""(?P<value>.*?[\d})!]|.*?\\pi)
    (?: \ ?(?P<sign>\\?%|\^\\circ|\\?\$|[€£¥¢])(?:\ ?(?P<scale>[CF]|\\text\{\ ?[CF]\}))?
      | (?P<words>(?:[ /]*+\\text\{[^\d{}\\^]*+\}(?:\^\{?[23]\}?)?){1,4})
      | \ ?(?P<bare>(?:[^\W\d_]|[ /])+)(?P<power>\^\{?[23]\}?)?
    )""",
    re.VERBOSE,
)
_WORD = re.compile(r"\w[aeiou]\w|(?=.*[aeiou])\w{4,}")
MAX_UNIT_WORDS = 4


def split_unit(text: str) -> tuple[str, str | None]:
    """Return a normalised answer's value, and the canonical name of its unit if it has one."""
    unit = None
    if match := _CURRENCY.fullmatch(text):
        text, unit = match[1] + match[3], UNIT_NAMES[match[2]]
    # The degrees of sin 30° belong to the angle, and π° is no way to write π.
    if (match := _SUFFIX.fullmatch(text)) and (suffix := _suffix_name(match)) and not _is_angle(match, suffix):
        text, unit = match["value"], suffix if unit in (None, suffix) else f"{unit} {suffix}"
    return unwrap(text), unit


def alters_value(word: str) -> bool:
    return bool(_ALTERS_VALUE.match(word.casefold()))


def looks_like_a_word(letters: str) -> bool:
    return bool(_WORD.fullmatch(letters)) and letters not in string.ascii_lowercase


def _is_angle(match: re.Match[str], suffix: str) -> bool:
    return suffix == "degree" and bool(re.search(r"\\(?:sin|cos|tan|cot|sec|csc|pi)(?![a-z])", match["value"]))


def _suffix_name(match: re.Match[str]) -> str | None:
    if match["sign"]:
        return UNIT_NAMES[match["sign"]] + re.sub(r"[^CF]", "", match["scale"] or "")
    written = (match["words"] or match["bare"] + (match["power"] or "")).replace("\\text", " ").casefold()
    if re.search(r"[^\w .{}^/%-]", written) or re.search(r"\{ ?M ?\}", match[0]):  # M may be a million
        return None
    words = re.findall(r"[^\W\d_]+|%", written.replace(".", "").replace("/", " per "))
    singular = [word.removesuffix("s") if len(word) > 2 and word not in UNIT_NAMES else word for word in words]
    names = [UNIT_NAMES.get(word, word) for word in singular]
    if not 0 < len(words) <= MAX_UNIT_WORDS:
        return None
    if any(_ALTERS_VALUE.match(" ".join(words[start:])) for start in range(len(words))):
        return None
    # Outside \text, letters are variables unless they clearly spell a unit or, after a space, a word.
    spaced = match["bare"] and match.string[match.end("value")] == " "
    is_word = spaced and looks_like_a_word(words[0])
    is_known = names[0] in _SPELLINGS and (len(words[0]) > 1 or not match["bare"])
    if not (is_known or is_word or (match["words"] and len(words[0]) > 1)):
        return None
    power = "".join(re.findall("[23]", written))
    if names[0] in ("square", "sq", "cubic"):
        power = "3" if names.pop(0) == "cubic" else "2"
    return " ".join(names) + power
