# Airflow with this provider, on MySQL 8. Run `make .env` once, then `docker compose up --build`.
# See docs/running/docker.md.

x-airflow: &airflow
  build: .
  environment: &environment
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__PARALLELISM: "8"
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__CORE__AUTH_MANAGER: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run make .env}
    AIRFLOW__API__SECRET_KEY: ${API_SECRET_KEY:?run make .env}
    AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run make .env}
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: mysql+mysqldb://airflow:${MYSQL_PASSWORD:?run make .env}@mysql:3306/airflow
    AIRFLOW__DELAY__CONN_ID: delay_ledger
    AIRFLOW_CONN_DELAY_LEDGER: mysql://airflow:${MYSQL_PASSWORD:?run make .env}@mysql:3306/airflow
  volumes:
    - ./dags:/opt/airflow/dags:ro
    - logs:/opt/airflow/logs

x-component: &component
  <<: *airflow
  restart: unless-stopped
  depends_on:
    init:
      condition: service_completed_successfully

x-patience: &patience
  interval: 30s
  timeout: 20s
  retries: 5
  start_period: 60s

services:
  mysql:
    image: mysql:8.4
    restart: unless-stopped
    environment:
      MYSQL_DATABASE: airflow
      MYSQL_USER: airflow
      MYSQL_PASSWORD: ${MYSQL_PASSWORD:?run make .env}
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    volumes:
      - mysql:/var/lib/mysql
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on a socket.
      test: [CMD, mysqladmin, ping, --host=127.0.0.1, --silent]
      interval: 5s
      timeout: 5s
      retries: 60

  init:
    <<: *airflow
    environment:
      <<: *environment
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:?run make .env}
    depends_on:
      mysql:
        condition: service_healthy
    command:
      - bash
      - -euc
      - |
        airflow db migrate
        airflow users create --username admin --password="$$ADMIN_PASSWORD" --role Admin \
          --firstname Airflow --lastname Admin --email admin@example.com

  api-server:
    <<: *component
    command: api-server
    ports:
      - 127.0.0.1:${PORT:-8080}:8080
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/monitor/health"]

  scheduler:
    <<: *component
    command: scheduler
    # Its tasks fail without the API server.
    depends_on:
      api-server:
        condition: service_healthy
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

  dag-processor:
    <<: *component
    command: dag-processor
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  triggerer:
    <<: *component
    command: triggerer
    healthcheck:
      <<: *patience
      test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local]

volumes:
  mysql:
  logs:
