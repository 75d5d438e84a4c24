"""Measure a service beside a bare loop over the same models: what real_models.py and gpu.py share."""

import argparse
import asyncio
import contextlib
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
import transformers
import uvloop
import yaml
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from benchmarks import prose
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import Array, Tensors, strings
from tests.serving import EXAMPLES, serve, service

transformers.logging.disable_progress_bar()


def _assert_close(answer: Tensors, expected: Any) -> None:
    (ours,) = answer.values()
    np.testing.assert_allclose(ours, expected, atol=0.01 * abs(expected).max())


@dataclass
class Work:
    uris: list[str]
    input: str
    rows: Array
    bare: Callable[[Array], Any]  # from rows as a caller has them, to answers on the host
    batch_sizes: Sequence[int]  # the bare loop takes the best of these
    request_rows: int = 1
    connections: int = 64
    split: bool = False  # the router in a process of its own, as in a cluster
    order: Callable[[Array], Array] | None = None  # how the bare loop may sort them, untimed
    fields: dict[str, Any] = field(default_factory=dict)  # of every model
    warms_up: bool = True  # before each side is timed; for a slow model the check of its answers will do
    shared: Tensors = field(default_factory=dict)  # further inputs, the same in every request
    check: Callable[[Tensors, Any], None] = _assert_close  # of our answer against the bare loop's

    def inputs(self, rows: Array) -> Tensors:
        return {self.input: rows, **self.shared}


def sentences() -> Array:
    found = prose.sentences()
    return strings(found, [len(found)])


def photos(count: int) -> Array:
    """JPEG files of different crops of one photo."""
    cat, files = Image.open(EXAMPLES / "photos/cat.jpg"), [io.BytesIO() for _ in range(count)]
    for index, file in enumerate(files):
        cat.crop((index % 64, index // 64, cat.width, cat.height)).save(file, "JPEG")
    return strings([file.getvalue() for file in files], [count])


def by_length(tokenizer: Any) -> Callable[[Array], Array]:
    return lambda rows: rows[np.argsort([len(tokenizer(row.decode()).input_ids) for row in rows])]


def text_work(uri: str, device: str, **settings: Any) -> Work:
    name = uri.partition("://")[2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(device)

    def bare(rows: Array) -> Array:
        tokens = tokenizer([row.decode() for row in rows], padding=True, return_tensors="pt")
        return model(**tokens.to(device)).logits.softmax(-1).cpu().numpy()

    return Work([uri], "text", sentences(), bare, order=by_length(tokenizer), **settings)


def photo_work(uris: list[str], device: str, count: int, **settings: Any) -> Work:
    names = [uri.partition("://")[2] for uri in uris]
    processors = [AutoImageProcessor.from_pretrained(name) for name in names]
    models = [transformers.AutoModelForImageClassification.from_pretrained(name).to(device) for name in names]

    def bare(rows: Array) -> Array:
        images = [Image.open(io.BytesIO(row)).convert("RGB") for row in rows]
        probs = [
            model(**processor(images, return_tensors="pt").to(device)).logits.softmax(-1)
            for processor, model in zip(processors, models, strict=True)
        ]
        return torch.stack(probs).mean(0).cpu().numpy()

    return Work(uris, "image", photos(count), bare, **settings)


@torch.inference_mode()
def bare_rate(work: Work, size: int, seconds: float) -> float:
    rows = work.order(work.rows) if work.order else work.rows
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    shuffled = [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]
    if work.warms_up:
        work.bare(shuffled[-1])
    done, started = 0, time.perf_counter()
    for count, batch in enumerate(itertools.cycle(shuffled), 1):
        done += len(work.bare(batch))
        # Sorted batches differ in cost, so only whole rounds of them count.
        whole = not work.order or count % len(shuffled) == 0
        if whole and time.perf_counter() - started > seconds:
            break
    return done / (time.perf_counter() - started)


async def served_rate(work: Work, url: str, seconds: float) -> float:
    """A closed loop that starts and ends with an idle server, so every row that was computed is counted."""
    address, requests = urlsplit(url), []
    for start in range(0, len(work.rows), work.request_rows):
        rows = work.rows[start : start + work.request_rows]
        body = rest.encode_request(Request(work.inputs(rows), {"binary_data_output": True}, None))
        head = f"POST {address.path}/infer HTTP/1.1\r\nHost: {address.netloc}\r\n"
        head += f"Content-Length: {len(body.data)}\r\n{rest.HEADER_LENGTH}: {body.header_length}\r\n\r\n"
        requests.append((head.encode() + body.data, len(rows)))
    started = time.perf_counter()

    def until_time_is_up() -> Iterator[tuple[bytes, int]]:
        for count, request in enumerate(itertools.cycle(requests)):
            is_whole = not work.order or count % len(requests) == 0  # as in the bare loop
            if is_whole and time.perf_counter() - started > seconds:
                return
            yield request

    upcoming = until_time_is_up()

    async def connection() -> int:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        done = 0
        with contextlib.closing(writer):
            for request, rows in upcoming:
                writer.write(request)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.split(b"\ncontent-length:")[1].split()[0]))
                assert head.startswith(b"http/1.1 200"), body
                done += rows
        return done

    done = await asyncio.gather(*(connection() for _ in range(work.connections)))
    return sum(done) / (time.perf_counter() - started)


def compare(title: str, work: Work, arguments: argparse.Namespace) -> None:
    fields = work.fields | yaml.safe_load(arguments.set)
    models = [{"name": f"m{index}", "uri": uri, **fields} for index, uri in enumerate(work.uris)]
    spec = {"models": models} | ({"combine": {"method": "mean"}} if len(models) > 1 else {})
    with torch.inference_mode():
        expected = work.bare(work.rows[:4])
    size = max(work.batch_sizes, key=lambda size: bare_rate(work, size, arguments.seconds / 4))
    with (
        contextlib.redirect_stdout(io.StringIO()),
        serve(service(spec), work.split) as served,
    ):  # it prints its log
        work.check(served.infer(work.inputs(work.rows[:4])), expected)
        if work.warms_up:
            uvloop.run(served_rate(work, served.model_url, arguments.seconds / 2))
        pairs = [
            (
                uvloop.run(served_rate(work, served.model_url, arguments.seconds)),
                bare_rate(work, size, arguments.seconds),
            )
            for _ in range(arguments.pairs)
        ]
        passes, rows = served.batches("m0")
        most = served.metric("ensemble_max_batch_rows", model="m0")
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    ratios = [served / bare for served, bare in pairs]
    print(
        f"{title}: served {ours:,.1f} rows/s ({work.connections} connections, {work.request_rows} rows a "
        f"request, {rows / passes:.1f} of {most:.0f} a pass); bare {bare:,.1f} (batches of {size}); "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main(description: str, works: dict[str, Callable[[], Work]], seconds: float, pairs: int = 3) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each side of a pair")
    parser.add_argument("--pairs", type=int, default=pairs)
    parser.add_argument("--set", default="{}", help="more fields for every model, as in '{compile: true}'")
    arguments = parser.parse_args()
    for title in arguments.rows or works:
        compare(title, works[title](), arguments)
