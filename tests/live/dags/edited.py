"""DAGs that a test edits in mid-wait, by setting ``EDITED``. Their ids start with the file's name."""

from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset
from recording import recorder

from airflow_delay_provider import DelayOperator

EDITED = False
FILE = Path(__file__).stem
REFUND = "issue_refund" if EDITED else "refund"


def delay(**arguments):
    return DelayOperator(task_id="wait", duration="{{ dag_run.conf.wait }}", key="{{ run_id }}", **arguments)


def steps(*names):
    return [EmptyOperator(task_id=name) for name in names]


with DAG(f"{FILE}_renamed"):
    delay(on_signal=REFUND) >> steps(REFUND, "escalate")

with DAG(f"{FILE}_inserted"):
    wait, (pay, escalate) = delay(on_signal="audit" if EDITED else "pay"), steps("pay", "escalate")
    wait >> escalate
    (wait >> EmptyOperator(task_id="audit") if EDITED else wait) >> pay

with DAG(f"{FILE}_removed"):
    delay(on_signal=None if EDITED else "refund") >> steps("escalate", *([] if EDITED else ["refund"]))

with DAG(f"{FILE}_not_chosen"):
    delay(next_module="escalate") >> steps(REFUND, "escalate")

with DAG(f"{FILE}_templated"):
    delay(on_signal="{{ '" + REFUND + "' }}") >> steps(REFUND, "escalate")

with DAG(f"{FILE}_effects"):
    effects = {"on_success_callback": recorder("callback"), "outlets": [Asset(FILE)]}
    delay(**effects if EDITED else {}) >> steps("next")

# Airflow does not serialize this argument, so the edit makes no new version.
with DAG(f"{FILE}_same_version"):
    wait = delay()
    wait._post_execute_hook = (lambda context, _: recorder("callback")(context)) if EDITED else None
    wait >> steps("next")
