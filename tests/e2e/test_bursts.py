"""Bursts through real processes, with model-free workers."""

from tests.e2e.test_failover import Streams
from tests.support.model_free import expected_output
from tests.support.stack import eventually


def test_a_worker_killed_in_a_burst_of_drafts_is_continued_by_one_without(stack):
    stack.start(step_seconds=0.01, draft=(2, 3), limits={"speculates": True})
    heir = stack.add_fake_worker(step_seconds=0.001).wait_ready()
    with stack.client() as client:
        streams = Streams(client, [([index], {"max_tokens": 400}) for index in range(4)])
        eventually(lambda: any(worker.accepted_tokens for worker in client.status().workers))
        stack.workers[0].kill()
        results = streams.results()
    assert [list(done.token_ids) for done in results] == [expected_output([index], 400) for index in range(4)]
    moved = [done.timings for done in results if done.timings.num_migrations]
    assert any(0 < timings.num_accepted_tokens < timings.num_draft_tokens for timings in moved)
    assert all(timings.worker == f"fake-{heir.process.pid}" for timings in moved)


def test_a_new_request_cuts_a_burst_short_and_a_cancel_waits_for_two_at_most(stack):
    # Left alone, a burst would run to the end of its blocks, over 60 steps.
    stack.start(step_seconds=0.05, scheduler={"max_burst_ms": 10_000})
    with stack.client() as client, client.stream([1], max_tokens=400) as stream:
        assert len(next(iter(stream)).token_ids) == 1
        assert client.generate([2], max_tokens=1).token_ids
        assert client.status().workers[0].num_steps < 40
    stack.scheduler.kill()
    stack.add_scheduler(max_burst_ms=500).wait_ready()
    with stack.client() as client:
        eventually(lambda: client.status().ready)
        with client.stream([1], max_tokens=400) as stream:
            next(iter(stream))
        stack.wait_idle()
        # The first token, and the two bursts of 10 steps that were in flight. A slow cancel may see one more begin.
        assert eventually(lambda: client.status().workers[0].num_steps) <= 31
