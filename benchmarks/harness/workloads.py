"""The work that every side does: seeded models, seeded requests, and plain torch's answers.

A request is a run of arrays, usually of one row. A peer either wires up `pre`, `member(i)` and `post` as
stages, or calls `fused()`, which does it all. ensemble-serving gets only the `exported` models.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Request: TypeAlias = Sequence[Array]
Batched: TypeAlias = Callable[[Sequence[Request]], list[Array]]
Shapes: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]  # by name, the dtype and the shape of a row

torch.set_num_threads(1)
# On a CPU the fused encoder layer is slower with a mask than the operators that an export runs.
torch.backends.mha.set_fastpath_enabled(False)


class Workload(ABC):
    inputs: Shapes
    output: tuple[int, ...]
    members: int
    rows = 1  # of each request
    checked = 32  # requests, before any load
    tolerance = 2e-5  # of each value in their answers

    def fetch(self) -> None:  # noqa: B027
        """Download what is needed, while there is still a network."""

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def requests(self) -> list[Request]: ...

    @abstractmethod
    def example(self) -> tuple[Tensor, ...]:
        """Two rows of a member's inputs, for exporting it."""

    def module(self, index: int) -> nn.Module:
        torch.manual_seed(100 + index)
        return self.build().eval()

    def pre(self, *arrays: Array) -> Request:
        return arrays

    def post(self, outputs: Sequence[Array]) -> Array:
        return sum(outputs[1:], outputs[0]) / len(outputs)

    def batched(self, function: Callable[..., Array]) -> Batched:
        """Lift a function of whole batches to one from a list of requests to a list of answers."""

        def run(requests: Sequence[Request]) -> list[Array]:
            result = function(*map(np.concatenate, zip(*requests, strict=True)))
            return [result[i * self.rows : (i + 1) * self.rows] for i in range(len(requests))]

        return run

    def forward(self, index: int) -> Callable[..., Array]:
        module = self.module(index)

        @torch.inference_mode()
        def run(*arrays: Array) -> Any:
            return module(*map(torch.from_numpy, arrays)).numpy()

        return run

    def member(self, index: int) -> Batched:
        return self.batched(self.forward(index))

    def fused(self) -> Batched:
        forwards = [self.forward(index) for index in range(self.members)]

        def run(*arrays: Array) -> Array:
            inputs = self.pre(*arrays)
            return self.post([forward(*inputs) for forward in forwards])

        return self.batched(run)

    @torch.inference_mode()
    def reference(self, requests: Sequence[Request]) -> list[Array]:
        """One request at a time, sharing no batching or padding code with the above."""
        modules = [self.module(index) for index in range(self.members)]
        return [
            torch.stack([m(*map(torch.from_numpy, r)) for m in modules]).mean(0).numpy() for r in requests
        ]

    def bad_request(self, failing_members: int) -> Request:
        """A valid request on which so many members' models raise."""
        raise NotImplementedError(f"no request makes {type(self).__name__} fail")

    def from_json(self, body: dict[str, Any]) -> Request:
        return tuple(np.asarray(body[name], dtype) for name, (dtype, _) in self.inputs.items())

    def exported(self, folder: Path) -> list[Path]:
        """Each member as a `.pt2`, kept until this file or torch changes."""
        folder /= hashlib.sha256(Path(__file__).read_bytes() + torch.__version__.encode()).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{type(self).__name__.lower()}{index}.pt2" for index in range(self.members)]
        free = [
            {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate((-1, *shape)) if size == -1}
            for _, shape in self.inputs.values()
        ]
        for index, path in enumerate(paths):
            if not path.exists():
                program = torch.export.export(self.module(index), self.example(), dynamic_shapes=free)
                torch.export.save(program, folder / "partial.pt2")
                (folder / "partial.pt2").rename(path)
        return paths


class Mlp(nn.Module):
    def __init__(self, widths: Sequence[int] = (256, 256)) -> None:
        super().__init__()
        sizes = itertools.pairwise((64, *widths))
        hidden = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
        self.net = nn.Sequential(*hidden, nn.Linear(widths[-1], 10))

    def forward(self, x: Tensor) -> Tensor:
        return torch.softmax(self.net(x), -1)


class Tabular(Workload):
    """The mean of three small networks: nearly all the cost is the server's."""

    inputs = {"x": ("float32", (64,))}
    output = (10,)
    members = 3

    def build(self) -> nn.Module:
        return Mlp()

    def example(self) -> tuple[Tensor, ...]:
        return (torch.zeros(2, 64),)

    def requests(self) -> list[Request]:
        random = np.random.default_rng(0)
        return [(random.standard_normal((self.rows, 64), np.float32),) for _ in range(64)]


class Network(Tabular):
    """One network of 1.6 million weights, so that nearly all the cost is the model's."""

    members = 1

    def build(self) -> nn.Module:
        return Mlp((1024, 1024, 512))


class Cascade(Tabular):
    """The first network answers, except for the quarter of rows that it is least sure of.

    Those get the mean of the other two.
    """

    @torch.inference_mode()
    def threshold(self) -> float:
        rows = np.concatenate([x for (x,) in self.requests()])
        return float(self.module(0)(torch.from_numpy(rows)).amax(-1).quantile(0.25))

    @torch.inference_mode()
    def reference(self, requests: Sequence[Request]) -> list[Array]:
        first, second, third = map(self.module, range(self.members))
        threshold = self.threshold()
        answers = []
        for (row,) in requests:
            x = torch.from_numpy(row)
            answer = first(x)
            if answer.max() < threshold:
                answer = (second(x) + third(x)) / 2
            answers.append(answer.numpy())
        return answers


class Clipped(Tabular):
    """A Python function clips each request's values before the three networks get them."""

    limit = 2

    def reference(self, requests: Sequence[Request]) -> list[Array]:
        return super().reference([(x.clip(-self.limit, self.limit),) for (x,) in requests])


class FragileMlp(nn.Module):
    """Raises if a row has a huge value in one column, as an embedding does for an unknown id."""

    def __init__(self, mlp: nn.Module, column: int) -> None:
        super().__init__()
        self.mlp = mlp
        self.column = column
        self.zeros = nn.Embedding(1, 1, padding_idx=0)  # the padding row is zero

    def forward(self, x: Tensor) -> Any:
        # The limit is far above the values that a server's warm-up tries.
        return self.mlp(x + self.zeros((x[:, self.column] > 1e20).long()))


class Fragile(Tabular):
    """The same networks, and each can be made to raise, by the column with its own number."""

    def module(self, index: int) -> nn.Module:
        return FragileMlp(super().module(index), column=index).eval()

    def bad_request(self, failing_members: int) -> Request:
        (x,) = self.requests()[0]
        x[0, :failing_members] = 1e21
        return (x,)


class PatchNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))

    def forward(self, patches: Tensor) -> Any:  # [..., 112, 112, 3] in and out
        flat = patches.reshape(-1, 112, 112, 3).permute(0, 3, 1, 2)
        return self.net(flat).permute(0, 2, 3, 1).reshape(patches.shape)


class Tiles(Workload):
    """An image is cut into four patches, which pass through a convolution and are stitched."""

    inputs = {"image": ("float32", (224, 224, 3))}
    output = (224, 224, 3)
    patches = (4, 112, 112, 3)
    members = 1

    def build(self) -> nn.Module:
        return PatchNet()

    def example(self) -> tuple[Tensor, ...]:
        return (torch.zeros(2, 112, 112, 3),)

    def pre(self, *arrays: Array) -> Request:
        return (arrays[0].reshape(-1, 2, 112, 2, 112, 3).swapaxes(2, 3).reshape(-1, *self.patches),)

    def post(self, outputs: Sequence[Array]) -> Array:
        return outputs[0].reshape(-1, 2, 2, 112, 112, 3).swapaxes(2, 3).reshape(-1, *self.output)

    def requests(self) -> list[Request]:
        random = np.random.default_rng(0)
        return [(random.random((1, 224, 224, 3), np.float32),) for _ in range(4)]

    @torch.inference_mode()
    def reference(self, requests: Sequence[Request]) -> list[Array]:
        module, answers = self.module(0), []
        for (image,) in requests:
            answer = np.empty_like(image)
            for rows in slice(0, 112), slice(112, 224):
                for columns in slice(0, 112), slice(112, 224):
                    answer[:, rows, columns] = module(torch.from_numpy(image[:, rows, columns])).numpy()
            answers.append(answer)
        return answers


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(8192, 128), nn.Embedding(256, 128)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(128, 4)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        hidden = self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=attention_mask == 0)
        keep = attention_mask.unsqueeze(-1)
        return self.head((hidden * keep).sum(1) / keep.sum(1))


class Text(Workload):
    """The mean of two small transformers, on 8 to 256 tokens with a median of 32."""

    inputs = {"input_ids": ("int64", (-1,)), "attention_mask": ("int64", (-1,))}
    output = (4,)
    members = 2

    def __init__(self, bucket: int) -> None:
        self.bucket = bucket  # 0 pads a batch to its longest row; n first splits it into bands n tokens wide

    def build(self) -> nn.Module:
        return Encoder()

    def example(self) -> tuple[Tensor, ...]:
        return torch.ones(2, 16, dtype=torch.int64), torch.ones(2, 16, dtype=torch.int64)

    def batched(self, function: Callable[..., Array]) -> Batched:
        def run(requests: Sequence[Request]) -> list[Array]:
            bands: dict[int, list[int]] = {}
            for i, (ids, _) in enumerate(requests):
                bands.setdefault((ids.shape[1] - 1) // self.bucket if self.bucket else 0, []).append(i)
            answers: dict[int, Array] = {}
            for band in bands.values():
                padded = np.zeros((2, len(band), max(requests[i][0].shape[1] for i in band)), np.int64)
                for row, i in enumerate(band):
                    for column, array in zip(padded, requests[i], strict=True):
                        column[row, : array.shape[1]] = array[0]
                answers.update(zip(band, function(*padded)[:, None], strict=True))
            return [answers[i] for i in range(len(requests))]

        return run

    def requests(self) -> list[Request]:
        random = np.random.default_rng(0)
        lengths = random.lognormal(np.log(32), 0.9, 256).clip(8, 256).astype(int)
        return [(random.integers(1, 8192, (1, n)), np.ones((1, n), np.int64)) for n in lengths]


def get(name: str, bucket: int = 0) -> Workload:
    """A name may end with the rows of each request, as `trees-256` does."""
    from benchmarks.harness import texts, trees  # which import this file

    kinds: dict[str, Callable[[], Workload]] = {
        "tabular": Tabular,
        "network": Network,
        "cascade": Cascade,
        "clipped": Clipped,
        "fragile": Fragile,
        "trees": trees.Trees,
        "columns": trees.Columns,
        "boosters": trees.Boosters,
        "forests": trees.Forests,
        "tiles": Tiles,
        "text": lambda: Text(bucket),
        "sentences": texts.Sentences,
        "passages": texts.Passages,
        "untyped_passages": texts.UntypedPassages,
    }
    kind, _, rows = name.partition("-")
    work = kinds[kind]()
    work.rows = int(rows or 1)
    return work
