# Every target installs what it needs into .venv. Written for GNU make 3.81, which macOS ships.

PYTHON ?= python3
PORT ?= 8080
BIN := .venv/bin

# mysqlclient has no wheel, so it installs only where its headers are.
MYSQL := $(shell (pkg-config --exists libmariadb || pkg-config --exists mysqlclient) 2>/dev/null && echo +mysql)
# A file of this name, followed by extras, records that they are installed.
WITH := .venv/installed-

.PHONY: help demo lint quick test test-mysql sql bench soak

help:
	@echo "make demo    Run an example on a local Airflow. ONCE=1 exits after it; PORT=8081 moves the UI."
	@echo "make quick   Run the linters, and the tests that need no server."
	@echo "make test    Run the linters and the tests. ARGS goes to pytest."
	@echo "make test-mysql  Run the ledger's tests and one live test on MySQL itself. It needs micromamba."
	@echo "make sql     Write sql/ from the migrations."
	@echo "make bench   Run the benchmarks, with ARGS."
	@echo "make soak    Run delays under random kills, with ARGS."
	@echo "make .env    Write the secrets for docker-compose.yaml."

demo: $(WITH)examples
	@exec $(BIN)/python -m devtools.demo --port '$(PORT)' $(if $(filter-out 0 no false,$(ONCE)),--once)

lint: $(WITH)test$(MYSQL)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/deptry airflow_delay_provider
	$(BIN)/mypy

quick: lint
	$(BIN)/pytest -q -m "not server" $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not variant" $(ARGS)

test-mysql: $(WITH)test+mysql .venv/mysql/bin/mysqld
	$(BIN)/pytest --mysql -m mariadb --timeout 1800 $(or $(ARGS),--ignore-glob '*/live/test_[!k]*')

sql: $(WITH)examples
	$(BIN)/python -m devtools.write_sql

bench: $(WITH)test$(MYSQL)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(WITH)test$(MYSQL)
	$(BIN)/python -m benchmarks.soak $(ARGS)

.env:
	$(PYTHON) -m devtools.env_file $@

$(WITH)%: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing into .venv: $*"
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt \
		--editable ".[$$(echo $* | tr + ,)]"
	@touch $@

# conda-forge has no MySQL for Linux on Arm. There the tests run the build for x86-64 under qemu.
ifeq ($(shell uname -sm),Linux aarch64)
.venv/mysql/bin/mysqld: CONDA := CONDA_OVERRIDE_GLIBC=2.36 CONDA_SUBDIR=linux-64
endif
.venv/mysql/bin/mysqld: | $(BIN)/uv
	$(CONDA) micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/mysql" --channel conda-forge mysql-server=8.4

$(BIN)/uv:
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Python 3.11 or newer is needed. Name one, as in: make demo PYTHON=python3.12' >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
