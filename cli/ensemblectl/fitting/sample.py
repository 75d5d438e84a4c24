"""A look at the data's inputs: which rows are copies of each other, and some rows as requests."""

import hashlib
import heapq
import random
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from ensemble_runtime.batching.rows import take
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Array, Tensors, to_bytes
from ensemblectl.data.progress import progress
from ensemblectl.data.reader import Reader

_MOST_BYTES = 2**30  # so that a thousand images fit as float32 tensors


class Sample(NamedTuple):
    """A row is known by its place among those that can be used."""

    numbers: list[int]  # of each row in the data
    keys: Array  # of each row: a hash of its inputs
    requests: dict[int, Tensors]  # a random choice of the rows, each as a request
    errors: dict[int, str]  # why other rows could not be read, by their numbers


def sample_of(reader: Reader, signature: Signature, most_requests: int, without: Container[int]) -> Sample:
    """`without` has the numbers of rows to leave out."""
    numbers: list[int] = []
    keys: list[int] = []
    errors: dict[int, str] = {}
    chosen: list[tuple[float, int, int, Tensors]] = []  # a heap of the rows that drew the highest lots
    chance = random.Random(0)
    least_lot = 0.0
    size = 0
    with progress("Looking for repeated rows", reader.total) as bar:
        for chunk in reader:
            errors |= chunk.errors
            for index, number in enumerate(chunk.rows.tolist()):
                if number in without:
                    continue
                inputs = take(signature.inputs, chunk.inputs, index, index + 1)
                content = b"".join(to_bytes(array) for array in inputs.values())
                if (lot := chance.random()) > least_lot:
                    copy = {name: array.copy() for name, array in inputs.items()}
                    heapq.heappush(chosen, (lot, len(numbers), len(content), copy))
                    size += len(content)
                while len(chosen) > most_requests or size > _MOST_BYTES:
                    least_lot, _, freed, _ = heapq.heappop(chosen)
                    size -= freed
                numbers.append(number)
                keys.append(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()))
            bar.update(len(chunk.span))
    requests = {place: inputs for _, place, _, inputs in chosen}
    return Sample(numbers, np.array(keys, np.uint64), requests, errors)
