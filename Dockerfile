FROM apache/airflow:3.4.1

COPY --chown=airflow:0 pyproject.toml README.md LICENSE /opt/delay-provider/
COPY --chown=airflow:0 airflow_delay_provider /opt/delay-provider/airflow_delay_provider
# Naming the image's own version keeps pip from replacing Airflow.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" apache-airflow-providers-fab \
    "/opt/delay-provider[mysql,examples]"
