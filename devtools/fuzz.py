"""Fuzz the readers of times and windows with atheris: ``python -m devtools.fuzz -max_total_time=600``."""

import json
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_delay_provider.errors import InvalidArgument, InvalidInput
from airflow_delay_provider.timing.amounts import MAX_SPAN, span
from airflow_delay_provider.timing.deadline import reopening
from airflow_delay_provider.timing.durations import parse_duration
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.timing.schedule import Schedule
from airflow_delay_provider.timing.time_of_day import parse_time_of_day
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.timing.zones import find_zone
from airflow_delay_provider.values import check_stored

NOW = datetime(2031, 3, 4, tzinfo=UTC)
SAMPLES = (
    *("1234.25", "P12DT13H14M15.25S", "12 days 13h14m15s", "12 13:14:15.25", "12 days, 13:14:15"),
    "<Interval [2031-11-12 13:14:15+00:00 -> 2032-11-12 13:14:15+00:00]>",
    *("1931377612", "1931377612345", "20311112T131415Z", "2031-11-12T13:14:15.25+01:00[Europe/Berlin]"),
    *("2031-11-12 13:14 Asia/Tokyo", "2031-11-12 13:14:15 +0545 NPT", "Wed, 12 Nov 2031 13:14:15 GMT"),
    *("Wed Nov 12 2031 13:14:15 GMT+1245 (Chatham)", "November 12th, 2031 at 11:14 p.m."),
    *("11:14:15 pm Asia/Tokyo", "13:14 -05:45"),
    *("mon-wed, f", "11:15-13:15, 14:15-18:15", "{'mon-thu': '11am-12pm', 'fri': ['22-11']}", "UTC+12:45"),
    *("America/New_York", "US-CA, NYSE, 2031-11-12..2031-11-14", "[datetime.date(2031, 11, 12)]"),
    '{"days":"mon","hours":"11:15-17:15","timezone":"EST","holidays":["GB"],"jitter":61.5,"draw":1234567891}',
)


def _duration(text):
    length = parse_duration(text, "duration", InvalidArgument).total
    assert timedelta() <= length <= MAX_SPAN + timedelta(microseconds=1)
    return length


def _window(field):
    def read(text):
        schedule = Schedule.parse(Window(**{field: text}), UTC)
        assert Schedule.restore(Window(**json.loads(json.dumps(schedule.as_fields())))) == schedule
        return schedule

    return read


READERS = {
    "amount": lambda text: span(text, "seconds"),
    "duration": _duration,
    "moment": lambda text: parse_moment(text, find_zone("America/New_York")),
    "time of day": parse_time_of_day,
    **{field: _window(field) for field in ("days", "hours", "timezone", "holidays")},
    "stored window": lambda text: reopening(text, NOW),
    "stored data": check_stored,
}


def readings(text):
    """What each reader that takes ``text`` makes of it. Only a coded error counts as a refusal."""
    found = {}
    for name, read in READERS.items():
        with suppress(InvalidInput):
            found[name] = read(text)
    return found


def main():
    import atheris

    # Only this package: instrumenting every country's calendar would take minutes.
    for name, module in list(sys.modules.items()):
        if name.startswith("airflow_delay_provider."):
            owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
            for function in (each for owner in owners for each in vars(owner).values()):
                if hasattr(function, "__code__") and function.__module__ == name:
                    atheris.instrument_func(function)
    with TemporaryDirectory() as corpus:
        for number, sample in enumerate(SAMPLES):
            Path(corpus, str(number)).write_text(sample)
        atheris.Setup([*sys.argv, "-timeout=5", corpus], lambda data: readings(data.decode(errors="replace")))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
