"""Printing results."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

REPEATS = 3


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(case: str, samples: Mapping[str, Sequence[float]]) -> None:
    """Print each series' median and range, and its ratio to the first series."""
    print(case)
    baseline = median(next(iter(samples.values())))
    for position, (name, values) in enumerate(samples.items()):
        spread = f"{_number(min(values))} to {_number(max(values))}, n={len(values)}"
        ratio = f"  x{median(values) / baseline:.2f}" if position and baseline else ""
        print(f"  {name:<32}{_number(median(values)):>8}  ({spread}){ratio}", flush=True)
