"""The side port of every service: /metrics, /health (alive) and /ready."""

import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily

from steeple.common.line_writer import LineWriter
from steeple.common.ports import listen


class _DroppedLines:
    def __init__(self, log_writer: LineWriter) -> None:
        self._writer = log_writer

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("steeple_dropped_log_lines", "Lines that stderr did not take.", self._writer.dropped)


def start_metrics(log_writer: LineWriter) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    REGISTRY.register(_DroppedLines(log_writer))


def serve_probes(host: str, port: int, is_ready: Callable[[], bool]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route = self.path.partition("?")[0]
            status = {"/metrics": 200, "/health": 200, "/ready": 200 if is_ready() else 503}.get(route, 404)
            body = generate_latest() if route == "/metrics" else self.responses[status][0].encode()
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, request: object, client_address: object) -> None:
            pass  # A scraper that hangs up is not news.

    server = Server((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listen(host, port)
    threading.Thread(target=server.serve_forever, args=(None,), name="probes", daemon=True).start()
