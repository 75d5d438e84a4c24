"""A random model, as a plain function of lists of rows. The server's stub and the reference both call it."""

import math
from dataclasses import dataclass

LABELS = ("cat", "dog", "eel")
WORDS = (b"de", b"en", b"")
IDS_EACH = 100  # a row's id is its request's number times this, plus its place

# Each tensor's name gives its type. ROWS becomes the model's own name for that size.
TYPES = {
    "ids": "INT64 ROWS",
    "scores": "FP64 ROWS 3",
    "others": "FP64 ROWS 3",
    "columns": "FP64 2 ROWS",
    "classes": "INT64 ROWS",
    "words": "BYTES ROWS",
    "tokens": "INT64 ROWS length",  # padded with 0
    "features": "FP64 ROWS -1",
    "query": "BYTES ROWS",  # broadcast
    "bias": "FP64 2",
    "scale": "INT64",
    "mode": "INT64",
    "number": "INT64",  # of the request, so that a model without `batch` can say whom it was called for
}
SHARED = ("bias", "scale", "mode", "number")  # these have no rows


@dataclass
class Model:
    name: str
    salt: int
    kind: str  # batched, or without `batch`: unbatched, mixing, one-to-many or remote
    takes: list[str]
    gives: list[str]
    labels: tuple[str, ...] | None
    fault: str | None
    seconds: float | None  # of a pass; None runs it on the spot
    max_rows: int
    instances: int
    replicas: int
    max_queued_rows: int
    delay: float

    @property
    def defaults(self):
        return {"scale": self.salt % 2 + 1, "mode": 0}

    def fault_for(self, ids):
        """Some faults strike every call, and the others only a call with an unlucky row."""
        if self.fault in ("is down", "hangs"):
            return self.fault
        if self.fault in ("raises", "crashes", "stalls") and any((id + self.salt) % 7 == 0 for id in ids):
            return self.fault
        return None

    def work_in(self, inputs):
        """What one call counts as: its rows, or for a model without `batch`, its request."""
        return inputs["ids"] if self.kind == "batched" else [inputs["number"] * IDS_EACH]

    def compute(self, inputs):
        count = len(inputs["ids"])
        shared = self.salt + sum(_digest(value) for name, value in inputs.items() if name in SHARED)
        columns = [value for name, value in sorted(inputs.items()) if name not in SHARED]
        seeds = [shared + _digest([column[row] for column in columns]) for row in range(count)]
        if self.kind == "mixing":
            seeds = [seed + _digest(seeds) for seed in seeds]
        if self.kind == "one-to-many":
            total = shared + _digest(seeds)
            seeds = [total + 5 * row for row in range(total % 5)]
        outputs = {
            "ids": [inputs.get("number", 0) * IDS_EACH + row for row in range(len(seeds))],
            "scores": [[seed % 17, seed % 13, seed % 11] for seed in seeds],
            "columns": [[seed % 19, seed % 7] for seed in seeds],
            "classes": [seed % 3 if seed % 29 else 3 for seed in seeds],  # now and then, one with no label
            "words": [WORDS[seed % 7 % 3] for seed in seeds],
        }
        if "tokens" in self.gives:
            rows = zip(seeds, inputs["tokens"], strict=True)
            outputs["tokens"] = [[(seed + token) % 9 for token in row] for seed, row in rows]
        return {name: outputs[name] for name in self.gives}


def _digest(value):
    """A whole number that depends on all of a value, but not on its padding or its rounding errors."""
    if isinstance(value, list | bytes):
        return sum(place * _digest(item) for place, item in enumerate(value, 1))
    return math.floor(value * 4 + math.pi / 1000)
