"""Every switch on Airflow's version.

Other modules ask for a switch by what it means, and never look at the version themselves. DAG files and tasks
load this, so it imports nothing more of Airflow. The contract tests compare each switch with the installed
Airflow. When support for a version ends, delete the switches that no longer vary.
"""

from airflow import __version__

_VERSION = tuple(int(part) for part in __version__.split(".")[:2])

# The run that a task sees has a `team_name`.
TASKS_KNOW_THEIR_TEAM = _VERSION >= (3, 3)
# A run that an operator starts has a run type of its own. Before, it counted as manual.
HAS_OPERATOR_RUN_TYPE = _VERSION >= (3, 3)
# Stats derives a metric's older name, such as `dag.<dag_id>.<task_id>.duration`, from the metric's tags, and
# a task instance lists its own tags. Before, the caller sent each name.
STATS_DERIVES_LEGACY_NAMES = _VERSION >= (3, 3)

# A DAG can be `draining`: it finishes the runs that it has, and is then paused.
HAS_DRAINING = _VERSION >= (3, 4)
# DAGs can have loops. Each task instance lies in a region, and XComs are kept by the instance's id.
HAS_REGIONS = _VERSION >= (3, 4)
# A line of the audit log has a `task_instance_id` and a `team_name`.
AUDIT_NAMES_INSTANCE_AND_TEAM = _VERSION >= (3, 4)
# The scheduler takes the runs of a backfill only after all other running runs.
PUTS_BACKFILLS_LAST = _VERSION < (3, 4)
