"""Reading what people type, and quoting it back in a message."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

_LONGEST_QUOTE = 80
# Pasted text brings typographic dashes and invisible characters along.
_PASTED = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | dict.fromkeys("\u200b\u200e\u200f\ufeff", "")
)


def tidy(value: object, longest: int = 200) -> str:
    """Lower-case text with single spaces. Empty, which no parser accepts, if it is too long or no text."""
    if not isinstance(value, str) or len(value) > longest:
        return ""
    return " ".join(value.translate(_PASTED).lower().split())


def split_list(text: str) -> list[str]:
    """The items of ``a, b``, or of ``['a', 'b']``, which is how Jinja renders a list."""
    items = re.split(r"[,;]", re.sub(r"""[][(){}'"]""", "", text))
    return [item.strip() for item in items if item.strip()]


def quote(value: object) -> str:
    """A short, one-line form of any value."""
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, int) and abs(value) >= 10**_LONGEST_QUOTE:
        return f"a number of over {_LONGEST_QUOTE} digits"
    # A container may be a payload given to the wrong argument.
    if isinstance(value, Mapping | list | tuple | set) and value:
        return f"a {type(value).__name__}"
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def suggest(word: str, names: Mapping[str, str]) -> str:
    """A sentence offering the name whose spelling, a key of ``names``, is nearest; empty if none is near."""
    nearest = get_close_matches(word, names, n=1)
    return f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
