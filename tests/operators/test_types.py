"""What a user's type checker sees."""

import inspect
import subprocess
import sys
from pathlib import Path

from airflow.sdk import BaseOperator

from airflow_delay_provider import DelayedRunOperator, DelayOperator
from airflow_delay_provider.operators.base import BaseDelayOperator, PartialArguments
from tests.support import ROOT


def test_mypy_passes_the_right_calls_and_catches_each_mistake():
    command = [sys.executable, "-m", "mypy", Path(__file__).with_name("typed_dag.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_typed_arguments_are_those_of_the_constructors():
    classes = (BaseOperator, BaseDelayOperator, DelayOperator, DelayedRunOperator)
    taken = {name for each in classes for name in inspect.signature(each.__init__).parameters}
    assert PartialArguments.__annotations__.keys() == taken - {"self", "kwargs"}
