import json
import signal
import subprocess
import sys


def test_native_lines_become_events_with_their_level_in_any_month():
    program = r"""
import os
from steeple.common.logs import configure_logging
configure_logging("worker", "info")
os.write(2, b"I0105 a\nE0925 b\nI1225 c\nW1225 d\nE1031 e\nF1101 f\nFailed \xff\n")
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()
    levels = [json.loads(line)["level"] for line in lines]
    assert levels == ["info", "error", "info", "warning", "error", "critical", "warning"]


def native(*lines):
    """A service that runs these lines, where `libc` is C code that keeps the GIL."""
    start = "import ctypes; from steeple.common.logs import configure_logging; libc = ctypes.PyDLL(None)"
    return [sys.executable, "-c", "\n".join([start, "configure_logging('worker', 'info', rank=3)", *lines])]


FLOOD = r"flood = b''.join(b'%0100d\n' % n for n in range(30_000)); libc.write(2, flood, len(flood))"


def test_a_native_flood_waits_for_neither_the_gil_nor_a_stalled_reader_and_arrives_whole():
    with subprocess.Popen(native(FLOOD), stderr=subprocess.PIPE) as service:
        assert service.wait(30) == 0
        events = [json.loads(line) for line in service.stderr]
    assert [int(event["event"]) for event in events] == list(range(30_000))
    assert list(events[0]) == ["time", "level", "event", "service", "request_id", "trace_id", "rank"]


def test_the_last_words_of_a_crash_arrive_even_without_a_newline():
    command = native(FLOOD, "libc.dprintf(2, b'DtException: no iter')", "libc.abort()")
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == -signal.SIGABRT and "Fatal Python error" in result.stderr
    assert '"event": "DtException: no iter"' in result.stderr


def test_an_unfinished_line_shows_while_the_service_hangs():
    with subprocess.Popen(native("libc.dprintf(2, b'waiting...')", "libc.pause()"), stderr=subprocess.PIPE) as service:
        line = service.stderr.readline()
        service.kill()
    assert json.loads(line)["event"] == "waiting..."
