"""Answering a long action as server-sent events: its progress, and then its answer or its failure.

``action_routes`` does this for a caller that accepts such events, as the page does.
"""

import json
import logging
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from threading import Thread

from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.errors import DelayError
from airflow_delay_provider.service.actions import Progress
from airflow_delay_provider.web.problems import status_of

log = logging.getLogger(__name__)

MEDIA_TYPE = "text/event-stream"


def stream(work: Callable[[Progress], BaseModel]) -> StreamingResponse:
    """The work has a thread of its own, so that it goes on when the caller leaves."""
    events: SimpleQueue[str | None] = SimpleQueue()

    def send(name: str, data: object) -> None:
        events.put(f"event: {name}\ndata: {json.dumps(data)}\n\n")

    def run() -> None:
        try:
            answer = work(lambda done, total: send("progress", {"done": done, "total": total}))
            send("answer", answer.model_dump(mode="json"))
        except DelayError as error:
            send("problem", {"status": status_of(error), "code": error.code, "detail": masked(error.detail)})
        except Exception:
            log.exception("An action on delays has failed.")
            send("problem", {"status": 500, "code": DelayError.code, "detail": "See the API server's log."})
        finally:
            events.put(None)

    def read() -> Iterator[str]:
        while event := events.get():
            yield event

    Thread(target=run, name="delays: action").start()
    # Without the header, nginx would hold the events back until the end.
    return StreamingResponse(read(), media_type=MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})
