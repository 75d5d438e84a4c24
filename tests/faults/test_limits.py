"""Past a limit the refusal is clear, costs little memory, and harms no other request."""

import gzip
import zlib

import pytest

from benchmarks.chaos import bad_input
from benchmarks.chaos.load import body_of
from benchmarks.chaos.watch import MIB

SIZE = 24 * MIB


@pytest.fixture(scope="module")
def served():
    with bad_input.capped(SIZE) as served:
        yield served
        assert served.metric("ensemble_in_flight_bytes") == 0


@pytest.mark.parametrize("case", bad_input.CASES.values(), ids=bad_input.CASES)
def test_a_request_past_a_limit_is_refused_under_a_cap_on_memory(served, case):
    bad_input.refuse(served, case, case.body(SIZE))


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_is_read_only_if_it_is_whole(served, encoding, compress):
    def post(content):
        return served.http.post(
            f"{served.model_url}/infer", content=content, headers={"Content-Encoding": encoding}
        )

    packed = compress(body_of(21) + b" " * 3 * MIB)
    assert post(packed).json()["outputs"][0]["data"] == [42, 2000]
    for broken in (packed[:-4], packed + packed, b"plain text"):
        assert (post(broken).status_code, "check its Content-Encoding" in post(broken).text) == (400, True)


@pytest.mark.parametrize("make", bad_input.USUAL.values(), ids=bad_input.USUAL)
def test_reading_three_times_as_much_takes_no_more_than_three_times_the_memory(make):
    assert bad_input.peak_bytes(make(3)) < 3.3 * bad_input.peak_bytes(make(1))
