"""Solve a ticket within 8 working hours. The clock stops while it waits for the customer.

Trigger `example_sla` when a ticket is opened, and `example_ticket_changed` whenever its status changes. The
last tasks only print.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayHook, DelayOperator, Window

TICKET = Param(7, type="integer")
TERMS = {"ticket": TICKET, "within": "8h", "days": "mon-fri", "hours": "09:00-17:00"}
CHANGE = {"ticket": TICKET, "status": Param("open", enum=["open", "waiting for the customer", "solved"])}

with DAG("example_sla", doc_md=__doc__, params=TERMS, tags=["example"]):

    @task
    def met(params):
        print(f"The ticket {params['ticket']} was solved in time.")

    @task
    def breached(params):
        print(f"Would tell the team's lead of the ticket {params['ticket']}.")

    clock = DelayOperator(
        task_id="clock",
        duration="{{ params.within }}",
        window=Window(days="{{ params.days }}", hours="{{ params.hours }}", timezone="Europe/Madrid"),
        business_time=True,
        key="sla/{{ params.ticket }}",
        on_signal="met",
    )
    clock >> [met(), breached()]

# One run at a time, so that a ticket's changes count in their order.
with DAG("example_ticket_changed", doc_md=__doc__, params=CHANGE, max_active_runs=1, tags=["example"]):

    @task(retries=3)
    def follow_status(params):
        """Return the working time that is left, in seconds, while the ticket's clock has not ended."""
        hook, key = DelayHook(), f"sla/{params['ticket']}"
        if params["status"] == "solved":
            hook.signal(key=key)
        if params["status"] == "waiting for the customer":
            # If the customer never answers, the clock goes on after 14 days.
            hook.hold(key=key, duration="14d", stop_clock=True, reason="It waits for the customer.")
        else:
            hook.release(key=key)
        clocks = hook.list(key=key, status="waiting")
        return clocks[0].remaining.total_seconds() if clocks else None

    follow_status()
