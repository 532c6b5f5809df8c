"""Send three mails, days apart, and stop when the customer converts. The tasks only print.

A run of `example_converted` cancels the key. That also stops a sequence which is not waiting at that moment.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayHook, DelayOperator

CUSTOMER = Param(17, type="integer")

with DAG("example_sequence", doc_md=__doc__, params={"customer": CUSTOMER, "pause": "2d"}, tags=["example"]):

    @task
    def mail(subject, params):
        print(f"Would send {subject!r} to the customer {params['customer']}.")

    def wait(task_id):
        return DelayOperator(
            task_id=task_id, duration="{{ params.pause }}", key="customer/{{ params.customer }}"
        )

    mails = [
        mail.override(task_id=f"mail{n}")(subject)
        for n, subject in enumerate(["Welcome", "Tips", "An offer"], 1)
    ]
    mails[0] >> wait("wait1") >> mails[1] >> wait("wait2") >> mails[2]

with DAG("example_converted", doc_md=__doc__, params={"customer": CUSTOMER}, tags=["example"]):

    @task
    def stop_mails(params):
        DelayHook().cancel(key=f"customer/{params['customer']}", reason="The customer converted.")

    stop_mails()
