"""Wait two days for an answer, or else escalate. The tasks only print.

Answer with a run of `example_answer`, or send the key `request/<number>` a signal from the Delays page.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayHook, DelayOperator

REQUEST = Param(17, type="integer")

with DAG("example_approval", doc_md=__doc__, params={"request": REQUEST, "patience": "2d"}, tags=["example"]):

    @task
    def ask(params):
        print(f"Would ask for the approval of the request {params['request']}.")

    @task
    def proceed(answer):
        print(f"The answer is {answer!r}.")
        return answer

    @task
    def escalate(params):
        print(f"Would escalate the request {params['request']}.")

    wait = DelayOperator(
        task_id="wait",
        duration="{{ params.patience }}",
        key="request/{{ params.request }}",
        on_signal="proceed",
    )
    ask() >> wait >> [proceed(wait.output["signal"]), escalate()]

with DAG("example_answer", doc_md=__doc__, params={"request": REQUEST, "approved": True}, tags=["example"]):

    @task
    def answer(params):
        DelayHook().signal(key=f"request/{params['request']}", data={"approved": params["approved"]})

    answer()
