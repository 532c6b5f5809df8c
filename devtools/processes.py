"""Starting, awaiting and ending child processes."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], T], what: str, timeout: float = 90, every: float = 0.25) -> T:
    """Return the first true result of ``condition``."""
    end = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Waited {timeout:.0f} s for {what}.")
        time.sleep(every)
    return result


class Child:
    """A process and its descendants, with their output in a file."""

    def __init__(self, command: Sequence[str | Path], log: Path, **options: Any) -> None:
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Not a session of its own: Linux shares the cores out by session, whatever the priorities.
                process_group=0,
                **options,
            )

    def family(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def signal(self, number: int) -> None:
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def kill(self) -> None:
        # Stopped first, so that nobody forks a child that would be missed.
        self.signal(signal.SIGSTOP)
        self.signal(signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"A process has exited. {self.log} ends:\n{self.log.read_text()[-3000:]}")
