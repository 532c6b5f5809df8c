"""An OpenTelemetry endpoint on loopback, for the set-up ``default`` of ``setups.py``."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _KeepTheBody(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received += self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class MetricsCollector(ThreadingHTTPServer):
    """A context manager. ``received`` has the bytes of all requests, with the metrics' names in them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _KeepTheBody)
        self.received = b""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def settings(self):
        """Return what makes a component of Airflow send its metrics here."""
        return {
            "metrics.otel_on": True,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRIC_EXPORT_INTERVAL": 1000,
        }
