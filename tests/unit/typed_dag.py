"""A user's DAG under ``mypy --strict``. Each ``type: ignore`` marks a mistake that mypy must catch."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayedRun, DelayedRunOperator, DelayHook, DelayOperator, Window


@task
def amount() -> int:
    return 1


@task
def send(address: object) -> None:
    print(address)


def right() -> None:
    with DAG("typed"):
        window = Window(days="mon-fri", hours={"mon-fri": "09:00-17:00"}, timezone="{{ params.zone }}")
        wait = DelayOperator(
            task_id="wait", delay_amount="{{ params.n }}", delay_unit="days", window=window, retries=5
        )
        send(wait.output["email"])
        DelayOperator(task_id="other", delay_amount=amount(), delay_unit="hours", key="k", on_signal="send")
        DelayOperator.partial(task_id="each", key="k").expand(duration=["1h"])
        DelayedRunOperator(task_id="later", trigger_dag_id="typed", until=datetime.now(UTC), jitter="5m")
    hook = DelayHook()
    print(hook.list(client_id=3, key_prefix="order/")[0].scheduled_at.year)
    print(len(hook.cancel(client_id=6, all=True, dry_run=True)))
    hook.release(hook.hold(client_id=5, duration=timedelta(hours=2)).id)
    hook.schedule_runs([DelayedRun(dag_id="typed", key="k", at="2031-03-04")], if_waiting="keep")


def wrong(hook: DelayHook) -> None:
    DelayOperator(task_id="wait", delay_amount=[1], delay_unit="days")  # type: ignore[arg-type]
    DelayOperator(task_id="wait", durration="1h")  # type: ignore[call-arg]
    DelayOperator(task_id="wait", duration=300)  # type: ignore[arg-type]
    DelayOperator(task_id="wait", duration="1h", debounce="yes")  # type: ignore[arg-type]
    DelayOperator(duration="1h")  # type: ignore[call-arg]
    DelayOperator.partial(task_id="wait", client_id=[1])  # type: ignore[arg-type]
    DelayedRunOperator(task_id="later", duration="1h")  # type: ignore[call-arg]
    DelayedRunOperator(task_id="later", trigger_dag_id="x", on_signal="a")  # type: ignore[call-arg]
    Window(days=3)  # type: ignore[arg-type]
    DelayedRun(dag_id="typed", key="k", at=timedelta(days=1))  # type: ignore[arg-type]
    hook.list(tenant=3)  # type: ignore[call-arg]
    hook.cancel(key=["a"])  # type: ignore[arg-type]
    hook.schedule_runs([], if_waiting="skip")  # type: ignore[arg-type]
    print(hook.get(1).deadline)  # type: ignore[attr-defined]
    from airflow_delay_provider import DelayOperater  # type: ignore[attr-defined]  # noqa: F401
