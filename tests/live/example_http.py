"""A local server behind the Connection ``example_http``, which the files in ``dags/`` call."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def serving(airflow, handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        address = {"conn_type": "http", "host": "127.0.0.1", "port": server.server_port}
        airflow.call("POST", "/connections", {"connection_id": "example_http", **address})
        yield server
        airflow.call("DELETE", "/connections/example_http")
        server.shutdown()
