"""How long the jobs that write hints rest between their rounds."""

import pytest

from airflow_delay_provider.keeper.hints import pause_after


@pytest.mark.parametrize(
    ("spent", "waiting", "is_hurried", "pause"),
    [
        pytest.param(0.002, 100, False, 0.5, id="few wait"),
        pytest.param(0.002, 4_000, False, 2, id="thousands wait"),
        pytest.param(0.002, 100_000, False, 5, id="a marked task is still seen within seconds"),
        pytest.param(0.02, 100, False, 3, id="a slow database"),
        pytest.param(0.02, 100_000, True, 0.5, id="a run is queued for a slot"),
    ],
)
def test_a_job_rests_longer_when_its_rounds_cost_more(spent, waiting, is_hurried, pause):
    assert pause_after(spent, waiting, is_hurried=is_hurried) == pytest.approx(pause)
