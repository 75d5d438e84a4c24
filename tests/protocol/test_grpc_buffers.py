"""What grpcio is taken to have buffered, and which reads give way."""

import gzip

import pytest

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.limits import BODY_BYTES, MIB
from ensemble_runtime.server.grpc.buffers import Connection, reads_to_refuse
from ensemble_runtime.server.grpc.compression import decompress


def slow_read(connection):
    read = connection.begin()
    read.checks = 2
    return read


def receiving(size, reads=1, at=0):
    connection = Connection()
    for _ in range(reads):
        slow_read(connection)
    connection.measure(size, at)
    return connection


def test_a_message_stops_counting_once_it_has_been_read():
    connection = receiving(30 * MIB, reads=2)
    connection.end(next(iter(connection.reads)), 25 * MIB)
    connection.measure(40 * MIB, 0)
    assert connection.buffered == pytest.approx(15 * MIB, rel=0.01)


def test_an_idle_stream_is_not_blamed_for_the_headers_or_cancelled_uploads_of_its_connection():
    connection = receiving(0)
    received = 0
    for _ in range(20):
        for _ in range(1000):
            connection.end(connection.begin(), 300)
            received += 300 + 1000
        connection.measure(received, 0)
        upload = slow_read(connection)
        received += 50 * MIB
        connection.measure(received, 0)
        assert connection.buffered == 50 * MIB
        connection.end(upload, None)
    connection.measure(received, 0)
    assert connection.buffered == 0


def test_a_read_holds_at_most_one_message_whatever_came_before_it():
    assert receiving(100 * BODY_BYTES).buffered == BODY_BYTES


def test_a_connection_with_the_address_of_a_closed_one_starts_afresh():
    connection = receiving(100 * MIB)
    connection.end(next(iter(connection.reads)), 100 * MIB)
    connection.measure(100 * MIB, 0)
    slow_read(connection)
    connection.measure(20 * MIB, 0)
    assert connection.buffered == 20 * MIB


def test_room_goes_to_small_messages_then_to_those_nearest_their_end_and_last_to_stalled_ones():
    small, begun, nearly_done = (receiving(size, at=60) for size in (MIB // 2, 10 * MIB, 90 * MIB))
    stalled = receiving(100 * MIB, at=0)
    connections = [stalled, begun, small, nearly_done]
    losers = [*begun.reads, *stalled.reads]
    assert reads_to_refuse(connections, 201 * MIB, 60) == []
    assert reads_to_refuse(connections, 95 * MIB, 60) == losers


def test_a_connection_gives_up_only_as_many_reads_as_it_must_and_none_that_has_just_begun():
    connection = receiving(100 * MIB, reads=10)
    oldest = next(iter(connection.reads))
    new = connection.begin()
    refused = reads_to_refuse([connection], 45 * MIB, 0)
    assert len(refused) == 6 and not {oldest, new} & {*refused}


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data + b"more"], ids=["cut", "long"])
async def test_damaged_compressed_data_is_invalid(damage):
    with pytest.raises(InvalidError, match="gzip or deflate"):
        await decompress(damage(gzip.compress(bytes(3 * MIB))), lambda _: None)
