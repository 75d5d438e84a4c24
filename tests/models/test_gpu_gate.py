"""A CUDA graph is recorded only while no other pass runs. tests/gpu shows it on a real device."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ensemble_runtime.models.running.gpu_gate import Gate


def test_a_recording_waits_for_running_passes_and_holds_new_ones_back():
    gate = Gate(wait_seconds=60)
    inside = set()
    overlaps = []
    recordings = []

    def passes(name):
        for _ in range(300):
            with gate.shared():
                inside.add(name)
                overlaps.append("recording" in inside)
                threading.Event().wait(0.0001)  # lets the other threads in
                inside.discard(name)
                with gate.alone() as is_alone:
                    if is_alone:
                        inside.add("recording")
                        threading.Event().wait(0.0001)
                        recordings.append(set(inside))
                        inside.discard("recording")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(passes, "abcd"))
    assert not any(overlaps)
    assert recordings
    assert all(seen == {"recording"} for seen in recordings)


def test_beside_a_long_pass_a_recording_gives_up_and_is_not_tried_again_at_once():
    gate = Gate(wait_seconds=0)
    long_pass = gate.shared()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(long_pass.__enter__).result()
        with gate.shared(), gate.alone() as beside_another:
            assert not beside_another
        thread.submit(long_pass.__exit__, None, None, None).result()
    with gate.shared(), gate.alone() as soon_after:
        assert not soon_after


def test_a_pass_that_enters_twice_does_not_hold_up_its_own_recording():
    gate = Gate(wait_seconds=0)
    with gate.shared(), gate.shared(), gate.alone() as is_alone:
        assert is_alone
