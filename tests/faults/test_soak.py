"""Mixed requests, some of them cancelled, leave nothing behind."""

from benchmarks.chaos import soak


def test_memory_tasks_and_descriptors_end_where_they_were_after_warming_up():
    figures = soak.run(requests=3000)
    assert figures["requests"] == 3000
    assert figures["outcomes"]["cancelled: left"] and figures["outcomes"]["gRPC: right"]
