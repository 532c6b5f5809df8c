"""A user's DAG under ``mypy --strict``. Each ``type: ignore`` marks a mistake that mypy must catch."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, task

from airflow_delay_provider import (
    Debounce,
    DelayedRun,
    DelayedRunOperator,
    DelayHook,
    DelayOperator,
    Throttle,
    Window,
)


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
        DelayOperator(task_id="turn", throttle=Throttle("mail/{{ params.tenant }}", limit=5, per="1m"))
        DelayOperator(
            task_id="digest", duration="2m", key="k", debounce=Debounce(max_wait="10m", collect=True)
        )
        DelayOperator(
            task_id="vote", time_of_day="09:00", key="k", on_signal="send", signals=2, lookback="30d"
        )
        DelayOperator(
            task_id="drip", duration="2d", key="k", if_waiting="keep", expires_after=timedelta(hours=1)
        )
        DelayOperator(task_id="any", duration="2d", key="k", if_waiting="{{ params.rule }}")
    hook = DelayHook()
    print(hook.signal(key="k", request_id="1").repeat, hook.hold(client_id=5, duration="1h").repeat)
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
    DelayOperator(task_id="wait", throttle="mail")  # type: ignore[arg-type]
    Throttle("mail", limit=5, per=60)  # type: ignore[arg-type]
    Throttle("mail", limit=5)  # type: ignore[call-arg]
    Debounce(max_wait=600)  # type: ignore[arg-type]
    Debounce(colect=True)  # type: ignore[call-arg]
    DelayOperator(task_id="wait", duration="1h", expires_after=600)  # type: ignore[arg-type]
    DelayOperator(task_id="wait", duration="1h", lookback=30)  # type: ignore[arg-type]
    DelayOperator(task_id="wait", duration="1h", signals=["ana"])  # type: ignore[arg-type]
    DelayOperator(task_id="wait", time_of_day=9)  # type: ignore[arg-type]
    DelayOperator(task_id="wait", duration="1h", if_waiting=True)  # type: ignore[arg-type]
    DelayedRunOperator(task_id="later", trigger_dag_id="x", signals=2)  # type: ignore[call-arg]
    DelayedRun(dag_id="typed", key="k", if_waiting="skip")  # type: ignore[arg-type]
    hook.signal(key="k", request_id=["1"])  # type: ignore[arg-type]
    Window(days=3)  # type: ignore[arg-type]
    DelayedRun(dag_id="typed", key="k", at=timedelta(days=1))  # type: ignore[arg-type]
    hook.list(tenant=3)  # type: ignore[call-arg]
    hook.cancel(key=["a"])  # type: ignore[arg-type]
    hook.schedule_runs([], if_waiting="skip")  # type: ignore[arg-type]
    print(hook.get(1).deadline)  # type: ignore[attr-defined]
    from airflow_delay_provider import DelayOperater  # type: ignore[attr-defined]  # noqa: F401
