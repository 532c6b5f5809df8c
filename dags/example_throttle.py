"""At most 5 mails a minute for each tenant, across two DAGs. The tasks only print."""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator, Throttle

PARAMS = {"tenant": Param(5, type="integer"), "limit": Param(5, type="integer"), "per": "1m"}
MAIL = Throttle("mail/{{ params.tenant }}", limit="{{ params.limit }}", per="{{ params.per }}")


@task
def send(what, params):
    print(f"Would send {what} for the tenant {params['tenant']}.")


with DAG("example_invoice_mail", doc_md=__doc__, params=PARAMS, tags=["example"]):
    DelayOperator(task_id="turn", throttle=MAIL) >> send("an invoice")

with DAG("example_newsletter", doc_md=__doc__, params=PARAMS, tags=["example"]):
    DelayOperator(task_id="turn", throttle=MAIL) >> send("the newsletter")
