from datetime import UTC, date, datetime, timedelta

import pendulum
import pytest

from airflow_delay_provider.errors import (
    InvalidArgument,
    InvalidDelayAmount,
    InvalidDelayUnit,
    InvalidExecutionTime,
    InvalidWindow,
)
from airflow_delay_provider.timing.days_off import MAX_DATES
from airflow_delay_provider.timing.deadline import TimeRules, check, plan, reopening
from airflow_delay_provider.timing.schedule import MAX_REASONS
from airflow_delay_provider.timing.window import Window

NEW_YORK = pendulum.timezone("America/New_York")
OFFICE = Window(days="mon-fri", hours="09:00-17:00")
US_OFFICE = Window(days="mon-fri", hours="09:00-17:00", holidays="US")
NIGHTS = Window(days="mon-fri", hours="22:00-06:00")
LUNCH = Window(days="mon-fri", hours="09:00-13:00, 14:00-18:00")
SHORT_FRIDAY = Window(hours={"mon-thu": "09:00-17:00", "fri": "09:00-15:00"})
FRIDAY = "2027-03-12 09:00"
STORED = (
    '{"days":"mon,tue,wed,thu,fri","hours":"09:00-17:00","timezone":"America/New_York",'
    '"holidays":["US-CA","2031-07-07"],"jitter":600.0,"draw":3398926610}'
)


def local(text):
    return datetime.fromisoformat(text).replace(tzinfo=NEW_YORK).astimezone(UTC)


def planned(now=FRIDAY, seed="a", **rules):
    return plan(TimeRules(**rules), now=local(now), zone=NEW_YORK, seed=seed)


def is_literal(value):
    return not (isinstance(value, str) and "{{" in value)


def test_a_day_is_86400_seconds_across_a_clock_change():
    now = pendulum.datetime(2027, 3, 13, 9, tz=NEW_YORK)
    deadline = plan(TimeRules(1, "days"), now=now, zone=NEW_YORK, seed="")
    assert repr(deadline.at) == repr(datetime(2027, 3, 14, 14, tzinfo=UTC))
    assert (deadline.notes, deadline.window) == ((), None)


def test_a_business_day_keeps_the_time_of_day_across_a_clock_change():
    deadline = planned(delay_amount=1, delay_unit="days", window=OFFICE, business_time=True)
    assert deadline.at == datetime(2027, 3, 15, 13, tzinfo=UTC)


@pytest.mark.parametrize(
    ("now", "length", "window", "expected"),
    [
        ("2027-03-12 15:00", (4, "hours"), OFFICE, "2027-03-15 11:00"),
        ("2027-03-12 09:00", (8, "hours"), OFFICE, "2027-03-15 09:00"),
        ("2027-03-12 15:00", (3, "days"), OFFICE, "2027-03-17 15:00"),
        ("2027-03-12 10:00", (1.5, "days"), OFFICE, "2027-03-15 14:00"),
        ("2027-03-13 12:00", (1, "days"), OFFICE, "2027-03-16 09:00"),
        ("2027-03-12 18:00", (30, "minutes"), OFFICE, "2027-03-15 09:30"),
        ("2031-07-03 10:00", (1, "days"), US_OFFICE, "2031-07-07 10:00"),
        ("2027-03-13 02:00", (1, "days"), NIGHTS, "2027-03-16 02:00"),
        ("2027-03-12 09:00", "PT48H", OFFICE, "2027-03-22 09:00"),
        ("2027-03-12 09:00", "48h", OFFICE, "2027-03-22 09:00"),
        ("2027-03-12 09:00", "2d 3h", OFFICE, "2027-03-16 12:00"),
        ("2027-03-12 12:00", "2h", LUNCH, "2027-03-12 15:00"),
        ("2027-03-12 10:00", "0.5d", LUNCH, "2027-03-12 15:00"),
        ("2027-03-12 14:00", "2h", SHORT_FRIDAY, "2027-03-15 10:00"),
        ("2027-03-11 16:00", "1d", SHORT_FRIDAY, "2027-03-15 09:00"),
        ("2027-03-11 10:00", "1.5d", SHORT_FRIDAY, "2027-03-12 13:00"),
        ("2027-03-12 09:00", "P2DT3H", OFFICE, "2027-03-16 12:00"),
        ("2027-03-12 09:00", timedelta(days=2), OFFICE, "2027-03-16 09:00"),
        ("2027-03-12 09:00", timedelta(hours=10), OFFICE, "2027-03-15 11:00"),
    ],
)
def test_business_time_counts_only_open_time(now, length, window, expected):
    rules = {"duration": length}
    if isinstance(length, tuple):
        rules = {"delay_amount": length[0], "delay_unit": length[1]}
    assert planned(now, window=window, business_time=True, **rules).at == local(expected)


@pytest.mark.parametrize(
    ("until", "window", "expected"),
    [
        ("2027-03-15 09:00", OFFICE, "2027-03-15 09:00"),
        ("2027-03-15 16:59:59.999999", OFFICE, "2027-03-15 16:59:59.999999"),
        ("2027-03-15 17:00", OFFICE, "2027-03-16 09:00"),
        ("2027-03-13 12:00", {"days": "mon-fri"}, "2027-03-15 00:00"),
        ("2027-03-13 05:00", NIGHTS, "2027-03-13 05:00"),
        ("2027-03-15 05:00", NIGHTS, "2027-03-15 22:00"),
        ("2027-03-14 00:00", Window(hours="02:30-04:00"), "2027-03-14 03:00"),
        ("2027-03-14 00:00", Window(hours="02:00-03:00"), "2027-03-15 02:00"),
        ("2027-03-15 10:00", Window(timezone="Europe/Madrid"), "2027-03-15 05:00"),
        ("2027-12-31 10:00", US_OFFICE, "2028-01-03 09:00"),
        ("2027-03-31 10:00", Window(holidays="US-CA"), "2027-04-01 00:00"),
        ("2027-03-31 10:00", Window(holidays="US"), "2027-03-31 10:00"),
    ],
)
def test_a_deadline_moves_to_the_first_open_moment(until, window, expected):
    assert planned(until=until, window=window).at == local(expected)


@pytest.mark.parametrize(
    ("until", "window", "notes"),
    [
        ("2031-07-03 10:00", OFFICE, ()),
        ("2031-07-02 18:30", OFFICE, ("18:30 is outside the hours 09:00-17:00 (America/New_York)",)),
        (
            "2031-07-04 10:00",
            Window(days="mon-fri", hours="09:00-17:00", holidays="NYSE"),
            ("Friday is Independence Day", "Saturday is not an open day", "Sunday is not an open day"),
        ),
        (
            "2031-07-04 16:00",
            SHORT_FRIDAY,
            (
                "16:00 is outside the hours 09:00-15:00 (America/New_York)",
                "Saturday is not an open day",
                "Sunday is not an open day",
            ),
        ),
        (
            "2031-12-25",
            Window(holidays="ES"),
            ("Thursday is Christmas Day", "Only the nationwide holidays of ES are counted"),
        ),
        ("2031-12-24", Window(holidays=["2031-12-24"]), ("Wednesday is a listed holiday (2031-12-24)",)),
        ("2035-07-04", Window(holidays="IN-DL"), ()),
    ],
)
@pytest.mark.filterwarnings("ignore:Requested Holidays")
def test_the_notes_say_why_a_deadline_moved(until, window, notes):
    assert planned(until=until, window=window).notes == notes


@pytest.mark.parametrize(
    ("until", "region", "last"), [("2110-07-04", "US-CA", 2100), ("2036-01-02", "IN-DL", 2035)]
)
@pytest.mark.filterwarnings("ignore:Requested Holidays")
def test_a_deadline_past_the_end_of_its_calendar_is_refused(until, region, last):
    with pytest.raises(InvalidWindow, match=f"holidays of {region} are known only to {last}.*List the dates"):
        planned(until=until, window=Window(holidays=region))


@pytest.mark.filterwarnings("ignore:Requested Holidays")
def test_a_delay_that_slips_past_the_end_of_its_calendar_still_goes_and_says_so():
    stored = planned(until="2035-12-31", window=Window(days="mon-fri", holidays="IN-DL")).window
    opening, notes = reopening(stored, local("2036-01-05 12:00"))
    assert (opening, notes[-1]) == (local("2036-01-07"), "The holidays of IN-DL are known only to 2035")


def test_the_longest_list_of_holidays_is_crossed_with_few_notes_and_can_be_stored():
    mondays = [date(2027, 3, 15) + timedelta(weeks=count) for count in range(MAX_DATES)]
    deadline = planned(duration="PT1H", window=Window(days="mon", holidays=mondays))
    assert deadline.at == local(str(mondays[-1] + timedelta(weeks=1)))
    assert deadline.notes[MAX_REASONS:] == ("More days are closed",)
    assert len(deadline.window.encode()) < 60_000


def test_a_window_whose_days_are_all_holidays_is_refused(mocker):
    mocker.patch("airflow_delay_provider.timing.days_off.DaysOff.name_of", return_value="a holiday")
    with pytest.raises(InvalidWindow, match="never opens"):
        planned(duration="PT1H", window=US_OFFICE)


@pytest.mark.parametrize(
    ("rules", "amount", "unit"),
    [
        ({"delay_amount": " 1,5", "delay_unit": "Hour"}, 1.5, "hours"),
        ({"duration": "PT90M", "jitter": "PT1H"}, 90, "minutes"),
        ({"duration": "PT48H"}, 2, "days"),
        ({"duration": "PT48H", "window": OFFICE, "business_time": True}, 48, "hours"),
        ({"duration": timedelta(milliseconds=500)}, 0.5, "seconds"),
        ({"until": "2027-03-12 20:00", "window": OFFICE}, 11, "hours"),
        ({"until": "2020-01-01", "if_past": "continue"}, 0, "seconds"),
    ],
)
def test_the_amount_and_unit_tell_what_was_asked(rules, amount, unit):
    deadline = planned(**rules)
    assert (repr(deadline.amount), deadline.unit) == (repr(amount), unit)


@pytest.mark.parametrize(("window", "expected"), [(None, "2027-03-12 18:00"), (OFFICE, "2027-03-15 09:00")])
def test_a_past_moment_may_continue_at_once_and_the_window_still_holds(window, expected):
    deadline = planned("2027-03-12 18:00", until="2020-01-01", if_past=" Continue", window=window)
    assert deadline.at == local(expected)
    assert "has already passed" in deadline.notes[0]


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ({"until": "2020-01-01"}, InvalidExecutionTime),
        ({"until": FRIDAY}, InvalidExecutionTime),
        ({"delay_amount": 1930377600, "delay_unit": "seconds"}, InvalidDelayAmount),
        ({"until": "9999-01-01", "window": OFFICE}, InvalidExecutionTime),
        ({"delay_amount": 1e-9, "delay_unit": "seconds", "jitter": "PT1H"}, InvalidExecutionTime),
        ({"delay_amount": "1e-999", "delay_unit": "days"}, InvalidExecutionTime),
        ({"duration": "P30000D", "window": OFFICE, "business_time": True}, InvalidDelayAmount),
        ({"duration": "PT300000H", "window": OFFICE, "business_time": True}, InvalidDelayAmount),
    ],
)
def test_a_deadline_out_of_reach_fails_when_planned_and_not_when_parsed(rules, error):
    check(TimeRules(**rules), is_literal)
    with pytest.raises(error):
        planned(**rules)


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ({}, InvalidDelayAmount),
        ({"delay_amount": 1, "delay_unit": "days", "until": "{{ x }}"}, InvalidDelayAmount),
        ({"duration": "P1D", "until": "2031-01-01"}, InvalidDelayAmount),
        ({"duration": "P1D", "delay_unit": "days"}, InvalidDelayAmount),
        ({"delay_amount": 0, "delay_unit": "{{ x }}"}, InvalidDelayAmount),
        ({"delay_amount": 40000, "delay_unit": "days"}, InvalidDelayAmount),
        ({"delay_amount": 1}, InvalidDelayUnit),
        ({"delay_amount": 1, "delay_unit": "weeks"}, InvalidDelayUnit),
        ({"duration": timedelta()}, InvalidDelayAmount),
        ({"duration": "P1M"}, InvalidDelayAmount),
        ({"duration": "0s"}, InvalidDelayAmount),
        ({"duration": "1 week", "window": OFFICE, "business_time": True}, InvalidDelayAmount),
        ({"duration": "1 12:00:00", "window": OFFICE, "business_time": True}, InvalidDelayAmount),
        ({"duration": "P1W", "window": OFFICE, "business_time": True}, InvalidDelayAmount),
        ({"duration": timedelta(hours=36), "window": OFFICE, "business_time": True}, InvalidDelayAmount),
        ({"until": "03/04/2031"}, InvalidExecutionTime),
        ({"until": "2031-01-01", "if_past": "skip"}, InvalidArgument),
        ({"until": "2031-01-01", "window": OFFICE, "business_time": True}, InvalidArgument),
        ({"duration": "P1D", "business_time": True}, InvalidArgument),
        ({"duration": "P1D", "window": OFFICE, "business_time": "False"}, InvalidArgument),
        ({"duration": "P1D", "jitter": 30}, InvalidArgument),
        ({"duration": "P1D", "jitter": timedelta(seconds=-1)}, InvalidArgument),
        ({"duration": "P1D", "window": "mon-fri"}, InvalidWindow),
        ({"duration": "P1D", "window": {"time_zone": "UTC"}}, InvalidWindow),
        ({"duration": "P1D", "window": Window(hours="9-5", timezone="{{ x }}")}, InvalidWindow),
    ],
)
def test_a_literal_mistake_fails_both_when_parsed_and_when_planned(rules, error):
    with pytest.raises(error):
        check(TimeRules(**rules), is_literal)
    with pytest.raises(error):
        planned(**rules)


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ({"delay_amount": "{{ x }}", "delay_unit": "days"}, InvalidDelayAmount),
        ({"delay_amount": 1, "delay_unit": "{{ x }}"}, InvalidDelayUnit),
        ({"duration": "{{ x }}"}, InvalidDelayAmount),
        ({"until": "{{ x }}"}, InvalidExecutionTime),
        ({"until": "2031-01-01", "if_past": "{{ x }}"}, InvalidArgument),
        ({"duration": "P1D", "jitter": "{{ x }}"}, InvalidArgument),
        ({"duration": "P1D", "window": "{{ x }}"}, InvalidWindow),
        ({"duration": "P1D", "window": Window(*["{{ x }}"] * 4)}, InvalidWindow),
        ({"duration": "P1D", "window": {"holidays": ["ES", "{{ x }}"]}}, InvalidWindow),
        ({"duration": "P1D", "window": Window(hours={"mon": ["{{ x }}"]})}, InvalidWindow),
    ],
)
def test_a_template_is_judged_only_when_planned(rules, error):
    check(TimeRules(**rules), is_literal)
    with pytest.raises(error):
        planned(**rules)


@pytest.mark.parametrize(
    ("rules", "first", "last"),
    [
        ({"until": "2027-03-13 12:00", "jitter": timedelta(hours=1)}, "2027-03-13 12:00", "2027-03-13 13:00"),
        ({"until": "2027-03-13", "jitter": "PT1H", "window": OFFICE}, "2027-03-15 09:00", "2027-03-15 10:00"),
        ({"until": "2027-03-13", "jitter": "P9D", "window": OFFICE}, "2027-03-15 09:00", "2027-03-15 17:00"),
        ({"duration": "PT7H", "jitter": "PT5H", "window": OFFICE}, "2027-03-12 16:00", "2027-03-12 17:00"),
        ({"until": "2027-03-15", "jitter": "P9D", "window": {"days": "mon-wed"}}, "2027-03-15", "2027-03-18"),
    ],
)
def test_jitter_spreads_delays_evenly_and_inside_the_window(rules, first, last):
    quarter = (local(last) - local(first)) / 4
    quarters = [(planned(seed=f"run {run}", **rules).at - local(first)) // quarter for run in range(200)]
    assert set(quarters) == {0, 1, 2, 3}
    assert min(quarters.count(index) for index in range(4)) > 30


def test_jitter_depends_on_the_seed_alone():
    first, retry = (planned(now, duration="PT1H", jitter="PT5M") for now in (FRIDAY, "2027-03-12 09:10"))
    assert first.at == local("2027-03-12 10:03:57.412281")
    assert retry.at - first.at == timedelta(minutes=10)
    assert first.notes == ("Jitter adds 3 minutes 57 seconds",)


def test_a_window_is_stored_with_the_dags_zone_and_the_jitter():
    window = Window(days="Weekdays", hours="9-17", holidays=["us-ca", date(2031, 7, 7)])
    assert planned(duration="P1D", window=window, jitter="PT10M").window == STORED


@pytest.mark.parametrize("stored", [STORED, STORED.replace("{", '{"added_later":1,')])
def test_a_window_stored_by_the_first_release_still_reopens(stored):
    # Ledgers hold this text: a release that fails here would strand their delays.
    assert reopening(stored, local("2031-07-03 16:59")) is None
    at, notes = reopening(stored, local("2031-07-03 17:00"))
    assert at == local("2031-07-08 09:07:54.824562")
    assert "Friday is Independence Day" in notes


@pytest.mark.parametrize(
    ("zone", "region", "now", "opening"),
    [
        # GB's calendar has no Easter Monday, and EST has no summer time.
        ("EST", "GB", "2031-04-14T00:00Z", "2031-04-14T14:00Z"),
        ("MST", "UA", "2031-07-01T00:00Z", "2031-07-01T16:00Z"),
        ("UTC-17:00", "GB", "2031-07-01T01:00Z", "2031-07-01T02:00Z"),
    ],
)
def test_a_stored_window_keeps_what_new_input_may_not_name(zone, region, now, opening):
    stored = STORED.replace("America/New_York", zone).replace("US-CA", region).replace("600.0", "0.0")
    assert reopening(stored, datetime.fromisoformat(now))[0] == datetime.fromisoformat(opening)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("US-CA", region) for region in ("YU", "US-ZZ")),
        *(('"America/New_York"', zone) for zone in ('"America/Atlantis"', "null")),
        *(("600.0", jitter) for jitter in ("-1", "1e999", "NaN", "9e13")),
        ("3398926610", "-1"),
        ('"09:00-17:00"', "[[]]"),
    ],
)
def test_a_stored_window_that_can_no_longer_be_read_is_a_coded_error(old, new):
    with pytest.raises(InvalidWindow):
        reopening(STORED.replace(old, new), local("2031-07-03 17:00"))


def test_a_moment_and_a_window_without_a_zone_are_in_the_given_one():
    rules = TimeRules(until="2031-03-04 09:00", window=OFFICE)
    deadline = plan(rules, now=local(FRIDAY), zone=pendulum.timezone("Asia/Taipei"), seed="")
    assert deadline.at == datetime(2031, 3, 4, 1, tzinfo=UTC)


def test_a_dags_fixed_offset_survives_storage():
    rules = TimeRules(duration="PT1H", window=OFFICE)
    stored = plan(rules, now=local(FRIDAY), zone=pendulum.FixedTimezone(19800), seed="").window
    assert reopening(stored, local(FRIDAY))[0] == datetime(2027, 3, 15, 3, 30, tzinfo=UTC)


@pytest.mark.parametrize("stored", ["", "[]", "{}", STORED[:-5]])
def test_a_damaged_stored_window_is_a_coded_error(stored):
    with pytest.raises(InvalidWindow, match="damaged"):
        reopening(stored, local(FRIDAY))
