"""Work after delays that cannot start until a test gives its pool a slot. Each test has its own pool."""

from airflow.sdk import DAG, task, task_group
from recording import after, record

from airflow_delay_provider import DelayOperator


def gated(task_id, pool="gate", **arguments):
    return after.override(task_id=task_id, pool=pool, **arguments)


def wait(task_id="wait", **arguments):
    return DelayOperator(task_id=task_id, **{"duration": "1s", "key": "{{ run_id }}"} | arguments)


with DAG("gated"):
    delay = wait()
    gated("after")(delay.output) >> after.override(task_id="later")()
    delay >> [gated("all_done", trigger_rule="all_done")(), after.override(task_id="tidy")().as_teardown()]

with DAG("gated_target", max_active_runs=1):
    gated("after")() >> after.override(task_id="tidy")().as_teardown()

with DAG("racing"):
    wait() >> gated("after", "race")()

with DAG("racing_target"):
    gated("after", "race")()

with DAG("draining_target"):
    gated("after", "drain")()

with DAG("stalling"):
    wait() >> gated("after", "stall")()

with DAG("stalling_target", max_active_runs=1):
    gated("after", "stall")()

with DAG("expiring"):
    wait(expires_after="8s") >> gated("after", "stall")()

with DAG("expiring_target"):
    gated("after", "stall")()

with DAG("limited"):
    wait() >> after.override(max_active_tis_per_dag=0)()

with DAG("joined"):
    [wait(), wait("other", duration="1h", key=None)] >> after()


@task
def items(dag_run):
    return [{"duration": length, "data": {"item": n}} for n, length in enumerate(dag_run.conf["lengths"])]


@task
def note_item(output, ti):
    record(ti.task_id, output["item"])
    return output


with DAG("gated_items"):
    delays = DelayOperator.partial(task_id="wait").expand_kwargs(items())
    sent = note_item.override(task_id="send", pool="gate").expand(output=delays.output)
    note_item.override(task_id="log").expand(output=sent)

with DAG("gated_group"):

    @task_group
    def each(duration, data):
        output = DelayOperator(task_id="wait", duration=duration, data=data).output
        note_item.override(task_id="send", pool="gate")(output)
        note_item.override(task_id="late", pool="gate", trigger_rule="one_success")(output)

    each.expand_kwargs(items())
