"""Running a module's tests that have the mark ``together`` at the same time, so that their waits overlap.

``conftest.py`` calls this. Pytest still selects, names and reports each test by itself, but the time of
them all shows as the set-up of the first.
"""

from concurrent.futures import ThreadPoolExecutor
from inspect import signature

import pytest

# A test's runs must not queue for a worker so long that they pass a deadline which the test has yet to move.
MOST_AT_ONCE = 6


def is_marked(item):
    return item.get_closest_marker("together") is not None


def run_all(request):
    """Run the selected tests of the request's module to their ends, and return each one's ``Future``."""
    tests = [
        item
        for item in request.session.items
        if is_marked(item) and item.getparent(pytest.Module) is request.node
    ]
    arguments = {test: _arguments_of(test, request) for test in tests}
    with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
        return {test: threads.submit(test.function, **arguments[test]) for test in tests}


def _arguments_of(test, request):
    """The request is the module's, so pytest refuses a fixture that lasts for one test, such as tmp_path."""
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    return {
        name: parameters[name] if name in parameters else request.getfixturevalue(name)
        for name in signature(test.function).parameters
    }
