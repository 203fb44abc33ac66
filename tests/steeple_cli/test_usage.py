import csv
import io
import json
from pathlib import Path

import pytest

from steeple_cli.report.reading import read_logs
from steeple_cli.report.usage import usage_by
from steeple_cli.report.usage_formats import as_csv
from tests.steeple_cli.test_report import SCHEMA_1, UPSTREAM, data, record, run

COUNTS = ("requests", "aborted", "failed", "choices", "prompt_tokens", "cached_tokens", "generated_tokens")
MARKED = ["=1+1", "+a", "-", "@a", "\ta", "\r=1", " =1", "\uff1d1", "#N/A", "'a", "", "\x1b[2Ja"]
MARKED += ["007", "1e5", "2024-01", "1/2", "(5)", "$5", "10:30 pm", "SEPT2", "1-Mar", "True"]
UNMARKED = ["acme", "t1", "e5", "3fa9c2", "may", "org/m-3.3", "(none)", 'a,"b";=1\nc', "[red]:smile:", "équipe", "½"]


@pytest.fixture
def write(tmp_path):
    def write(*records, name="log"):
        (tmp_path / name).write_text("".join(json.dumps(each) + "\n" for each in records))
        return str(tmp_path / name)

    return write


def groups(*arguments, by="tenant"):
    return data("--by", by, *arguments)["groups"]


def counts(group):
    return tuple(group[field] for field in COUNTS)


def csv_rows(*arguments):
    text = run("--by", "tenant", "--csv", *arguments).stdout_bytes.decode()
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_a_prompt_counts_once_and_its_choices_add_up(write):
    log = write(
        record(tenant="a", choice=0, num_cached_tokens=16, worker_time_seconds=2),
        record(tenant="a", choice=1, num_cached_tokens=96, worker_time_seconds=0.5, queue=4),
        record(tenant="b", choice=0, worker_time_seconds=0),
    )
    a, b = groups(log)
    assert (counts(a), a["worker_seconds"]) == ((1, 0, 0, 2, 100, 16, 22), 2.5)
    assert (counts(b), b["worker_seconds"]) == ((1, 0, 0, 1, 100, 0, 11), 0)
    assert (a["first_token"]["p50"], a["first_token"]["p99"], a["e2e"]["p99"]) == (1, 5, 7)

    row = csv_rows(log)[0]
    assert tuple(map(int, counts(row))) == counts(a)
    assert (row["worker_seconds"], row["first_token_p99_seconds"]) == ("2.5", "5.0")
    lines = [" ".join(line.split()) for line in run(log, "--by", "tenant").stdout.splitlines()]
    assert {"a 1 0 0 100 16 22 2.50", "a 1 s 5 s 5 s 3 s 7 s 7 s"} <= set(lines)


def test_a_request_that_was_cut_short_counts_what_was_computed(write):
    log = write(
        record(tenant="a", finish_reason="abort", num_prefilled_tokens=0, num_generation_tokens=0),
        record(tenant="b", finish_reason="error", num_prefilled_tokens=40, num_generation_tokens=0),
        record(tenant="c", finish_reason="abort", num_prefilled_tokens=100),
        record(finish_reason="abort"),
    )
    assert list(map(counts, groups(log))) == [
        (1, 1, 0, 1, 0, 0, 0),
        (1, 0, 1, 1, 40, 0, 0),
        (1, 1, 0, 1, 100, 0, 11),
        (1, 1, 0, 1, 100, 0, 11),
    ]


def test_a_failover_counts_once_across_files_in_any_order(write):
    lost = write(record("r", key="1", finish_reason="abort", num_generation_tokens=3), name="lost")
    resumed = record("r", at=9, key="1", attempt=1, tenant="a", adapter="sql")
    same_id = record("r", key="2", tenant="a", adapter="sql")
    later = write(resumed, same_id, name="later")
    for files in (lost, later), (later, lost, later):
        (group,) = groups(*files, by="tenant,adapter")
        assert (group["tenant"], group["adapter"], counts(group)) == ("a", "sql", (2, 0, 0, 2, 200, 0, 22))


@pytest.mark.parametrize("log", [SCHEMA_1, UPSTREAM])
def test_older_records_have_no_tenant_and_unknown_worker_seconds(log):
    (group,) = groups(log)
    whole = data(log)
    assert (group["tenant"], group["worker_seconds"]) == (None, None)
    assert all(group[field] == whole[field] for field in ("requests", "prompt_tokens", "generated_tokens"))
    assert csv_rows(log)[0]["worker_seconds"] == ""


def test_a_partial_sum_of_worker_seconds_says_so(write):
    log = write(record(), record(worker_time_seconds=2))
    (group,) = groups(log)
    assert (group["worker_seconds"], group["choices_without_worker_seconds"]) == (2, 1)
    assert ">=2.00" in run(log, "--by", "tenant").stdout


def test_labels_combine_with_each_other_and_the_other_flags(write, tmp_path):
    log = write(*(record(tenant=tenant, model=model, revision="r") for tenant, model in ("bm", "an", "am", "am")))
    found = groups(log, "--by", "model,revision")
    assert [(*list(group.values())[:3], group["requests"]) for group in found] == [
        (*"amr", 2),
        (*"anr", 1),
        (*"bmr", 1),
    ]
    assert [group["tenant"] for group in groups(log, "--model", "n", "--html", tmp_path / "page.html")] == ["a"]
    assert "Waterfall" in Path(tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--by tenant,team", "'team' is not one of"), ("--csv", "needs --by"), ("--by model --csv --json", "not both")],
)
def test_bad_flags_are_refused(flags, message):
    assert message in run(SCHEMA_1, *flags.split(), status=2).stderr


def test_a_name_stays_text_and_none_passes_for_a_missing_one(write):
    names = [*sorted(MARKED + UNMARKED), None]
    log = write(*(record(tenant=name) for name in names))
    assert [group["tenant"] for group in groups(log)] == names
    assert [row["tenant"] for row in csv_rows(log)] == [f"'{name}" if name in MARKED else name or "" for name in names]
    assert "\x1b" not in as_csv(["tenant"], usage_by(read_logs([log]), ["tenant"]), for_terminal=True)

    text = run(log, "--by", "tenant").stdout
    assert text.replace("\n", "").isprintable()
    shown = [line.partition("  ")[0] for line in text.partition("Latency\n")[2].splitlines()[1:]]
    assert len(set(shown)) == len(names)
    assert {"acme", "(none)", "'(none)'", "'[red]:smile:'", r"'\x1b[2Ja'"} <= set(shown)
