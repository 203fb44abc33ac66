import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from scheduler_svc.core.request import End
from scheduler_svc.telemetry.spans import emit_spans
from scheduler_svc.telemetry.timing_log import Labels, TimingLog, timing_record
from steeple import Timings
from steeple.common.settings import StartupError
from steeple.v1 import inference_pb2
from tests.support.core import Harness, limits


def record(request):
    return timing_record(request, request.end, request.num_generated, Labels(None, 0, 0, "", ""))


def seconds(request):
    return {key.removesuffix("_seconds"): value for key, value in record(request).items() if key.endswith("_seconds")}


def test_the_phases_add_up():
    h = Harness(limits(max_num_seqs=1))
    h.add("ahead", 10, 2)
    request = h.add("a", 300, 5)
    request.timeline.arrived -= 0.5
    h.run()
    assert seconds(request) == {
        "e2e_latency": 9.5,
        "gateway_time": 0.5,
        "queued_time": 2,
        "image_encode": None,
        "restore": None,
        "prefill_time": 3,
        "decode_time": 4,
        "inference_time": 7,
        "mean_time_per_output_token": 1,
        "prefill_interrupt": 0,
        "stalled_time": 0,
        "decode_only_itl": 1,
        "worker_time": 7,
    }
    assert record(request)["num_prefill_chunks"] == 3


def test_encoding_is_a_phase_of_its_own_and_interrupts_others():
    h = Harness(limits(max_num_seqs=2), step_seconds=lambda plan: 0.02 if plan.sequences else 0, image_seconds=0.5)
    stream = h.add("stream", 10, 100)
    h.step()
    first = h.add_with_images("first", [(b"a", 20), (b"b", 20), [1]], 2)
    h.run()
    again = h.add_with_images("again", [(b"a", 20), [2]], 2)
    h.run()
    parts = seconds(first)
    assert parts["image_encode"] == pytest.approx(1.2, abs=0.13) and parts["queued_time"] == pytest.approx(0)
    phases = "gateway_time", "queued_time", "image_encode", "prefill_time", "decode_time"
    assert sum(parts[phase] for phase in phases) == pytest.approx(parts["e2e_latency"])
    assert seconds(stream)["prefill_interrupt"] == pytest.approx(1, abs=0.02)
    assert seconds(stream)["decode_only_itl"] == pytest.approx(0.02, rel=0.02)
    assert [record(request)["num_images"] for request in (stream, first, again)] == [0, 2, 1]
    assert seconds(again)["image_encode"] == 0


def test_the_spans_of_a_request_with_an_image_follow_one_another():
    h = Harness(image_seconds=0.15)
    h.now = 1.0
    request = h.add_with_images("a", [(b"a", 20)], 3)
    h.now = 3.0
    h.run()
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    emit_spans(provider.get_tracer("test"), "", request.timeline, record(request))
    *phases, whole = exporter.get_finished_spans()
    assert [span.name for span in phases] == ["queue", "image_encode", "queue", "prefill", "decode"]
    assert [(span.end_time - span.start_time) / 1e9 for span in phases] == pytest.approx([2, 2.15, 0, 1, 2])
    assert whole.attributes["steeple.image_encode_seconds"] == pytest.approx(2.15)


def test_an_encoding_that_is_cut_short_lasts_until_the_end():
    h = Harness(image_seconds=100)
    request = h.add_with_images("a", [(b"a", 20)], 2)
    h.now = 2.0
    h.step()
    h.core.finish(request, End.ABORT, 7.0)
    assert [seconds(request)[phase] for phase in ("queued_time", "image_encode", "prefill_time")] == [2, 5, None]


@pytest.mark.parametrize(("steps", "reached"), [(0, []), (1, ["prefill_time", "inference_time"])])
def test_phases_that_a_cancelled_request_never_reached_are_null(steps, reached):
    h = Harness()
    request = h.add("a", 300, 5)
    for _ in range(steps):
        h.step()
    h.core.finish(request, End.ABORT, 7.0)
    known = {name: value for name, value in seconds(request).items() if value is not None}
    assert list(known) == ["e2e_latency", "gateway_time", "queued_time", *reached, "worker_time"]
    assert known["queued_time"] + known.get("prefill_time", 0) == known["e2e_latency"] == 7


def test_one_token_has_no_mean():
    h = Harness()
    request = h.add("a", 10, 1)
    h.run()
    assert [seconds(request)[name] for name in ("decode_time", "mean_time_per_output_token", "decode_only_itl")] == [
        0,
        None,
        None,
    ]


def test_a_mixed_step_interrupts_by_what_it_takes_beyond_its_decodes():
    h = Harness(step_seconds=lambda plan: 0.02 + 0.001 * sum(plan.counts[plan.num_decodes :]))
    request = h.add("a", 10, 100)
    for _ in range(80):
        h.step()
    h.add("long", 400, 1)
    h.run()
    assert seconds(request)["prefill_interrupt"] == pytest.approx(0.4, rel=0.05)
    assert seconds(request)["decode_only_itl"] == pytest.approx(0.02, rel=0.05)


def test_time_spent_preempted_is_stalled_time():
    h = Harness(limits(num_blocks=7))
    h.add("old", 100, 200)
    request = h.add("new", 100, 200)
    h.run()
    assert seconds(request)["stalled_time"] > 100
    assert seconds(request)["decode_only_itl"] == pytest.approx(1, rel=0.02)


def test_the_record_the_message_and_the_sdk_have_the_same_fields():
    h = Harness()
    request = h.add("a", 10, 1)
    h.run()
    assert set(record(request)) == set(inference_pb2.Timings.DESCRIPTOR.fields_by_name) == set(Timings.__annotations__)


def test_the_log_is_appended_to_even_after_a_torn_line(tmp_path):
    path = tmp_path / "request_metrics.jsonl"
    path.write_text('{"request_id": "old"}\n{"request_id": "to')
    log = TimingLog(tmp_path)
    log.write({"request_id": "new"})
    log.close()
    lines = path.read_text().splitlines()
    assert [json.loads(line)["request_id"] for line in (lines[0], lines[2])] == ["old", "new"]


def test_a_log_folder_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot write the timing log"):
        TimingLog(tmp_path / "file" / "logs")
