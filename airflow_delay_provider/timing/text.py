"""Tidies what people type, and quotes it back in a message. Every reader of an argument uses these."""

import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number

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


def printed(value: object) -> str:
    """Tidy text, also of a number or a numpy scalar, which print as they are read."""
    if isinstance(value, Number) or type(value).__module__ == "numpy":
        # Python refuses to print an integer of thousands of digits.
        with suppress(ValueError):
            return tidy(str(value))
    return tidy(value)


def split_list(text: str) -> list[str]:
    """The items of ``a, b``, or of ``['a', 'b']``, which is how Jinja renders a list."""
    items = re.split(r"[,;]", re.sub(r"""[][(){}'"]""", "", text))
    return [item.strip() for item in items if item.strip()]


def quote(value: object) -> str:
    """A short, one-line form of any value."""
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, int) and abs(value) >= 10**_LONGEST_QUOTE:
        return f"a number of over {_LONGEST_QUOTE} digits"
    # A container may be private data that was given to the wrong argument, and messages end up in logs.
    if isinstance(value, Mapping | list | tuple | set) and value:
        return f"a {type(value).__name__}"
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        # It holds such an integer, as a Fraction may, or is nested too deep.
        return f"a {type(value).__name__}"
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def suggest(word: str, names: Mapping[str, str]) -> str:
    """A sentence offering the name whose spelling, a key of ``names``, is one slip away; else empty."""
    slips = _slips(word)
    alike = (name for name in names if abs(len(name) - len(word)) <= 1 and slips & _slips(name))
    near = word if word in names else next(alike, None)
    return f" Did you mean {names[near]!r}?" if near else ""


def _slips(word: str) -> set[str]:
    """Return the word with each letter left out in turn. "madird" and "madrid" then share "madid"."""
    if len(word) <= 3:
        # "es" is no slip for "us", so in a short word only the order of the letters may be wrong.
        return {"".join(sorted(word))}
    return {word[:index] + word[index + 1 :] for index in range(len(word) + 1)}
