"""Running the tests that have the mark ``together`` at the same time, so that their waits overlap.

``conftest.py`` calls this. All such tests of one shared Airflow run first, whichever module they are in.

- A test that takes only ``airflow`` and its parameters runs on a thread of the pool. Pytest still selects,
  names and reports it, but its time shows as the set-up of another test.
- A test that takes other fixtures, such as a browser, is run by pytest as usual, beside the pool.
"""

from concurrent.futures import ThreadPoolExecutor
from inspect import signature

# A test's runs must not queue for a worker so long that they pass a deadline which the test has yet to move.
MOST_AT_ONCE = 10


def is_marked(item):
    return item.get_closest_marker("together") is not None


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def runs_on_a_thread(item):
    fixtures = signature(item.function).parameters.keys() - _parameters(item).keys()
    return is_marked(item) and fixtures == {"airflow"}


def _starts_first(item):
    return item.get_closest_marker("together").kwargs.get("first", False)


class Pool:
    """Starts the tests of ``items`` that run on threads."""

    def __init__(self, airflow, items):
        self._threads = ThreadPoolExecutor(MOST_AT_ONCE)
        tests = sorted(filter(runs_on_a_thread, items), key=_starts_first, reverse=True)
        self._outcomes = {
            test: self._threads.submit(test.function, airflow, **_parameters(test)) for test in tests
        }
        self.is_running = bool(tests)

    def finish(self):
        self._threads.shutdown()
        self.is_running = False

    def drop_what_has_not_begun(self):
        self._threads.shutdown(wait=False, cancel_futures=True)

    def raise_failure_of(self, test):
        self._outcomes[test].result()
