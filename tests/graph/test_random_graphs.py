"""Whatever the graph, the timing and the company, a request gets what a plain evaluation gives it.

The reference takes one row at a time through one step at a time, and shares no code with the server.
"""

import asyncio
import functools
import random
import statistics

import numpy as np
import pytest

from ensemble_runtime.errors import ModelError
from tests.graph.graphs import build, call, model, nothing_left

pytestmark = pytest.mark.looptime

POISON = 13  # a fragile model fails on a request whose `tag` is this


class Failed(Exception):
    pass


def arithmetic(number, p, q):
    """Whole numbers and, through the means, short binary fractions: exact in any order of summing."""
    return (p * (number % 3 + 1) + q + number) % 17


class Case:
    def __init__(self, chance):
        self.chance, self.steps, self.models, self.fragile = chance, {}, {}, set()
        self.plain = chance.random() < 0.4  # only what the door allows
        self.readable = ["request.x"]
        self.readable.append(self.add_model())
        for _ in range(chance.randint(1, 7)):
            kinds = [self.add_model, self.add_combine, *([] if self.plain else [self.add_cascade])]
            self.readable.append(chance.choice(kinds)())
        self.outputs = [*chance.sample(self.readable[1:-1], chance.randint(0, 1)), self.readable[-1]]

    def add(self, **step):
        name = f"s{len(self.steps)}"
        self.steps[name] = {"name": name, **step}
        return name

    def add_model(self, **fields):
        chance, number = self.chance, len(self.steps)
        fragile, dim = chance.random() < 0.25, "batch" if self.plain else chance.choice(["batch", "rows"])

        def function(p, q, tag):
            if fragile and tag == POISON:
                raise ValueError("poison")
            return arithmetic(number, p, q)

        self.fragile |= {f"s{number}"} if fragile else set()
        self.models[f"m{number}"] = model(
            function,
            [f"p FP64 {dim} 2", f"q FP64 {dim} 2", "tag INT64"],
            f"y FP64 {dim} 2",
            seconds=chance.choice([0, 0.01, 0.1]),
            max_rows=chance.randint(1, 6),
            instances=chance.randint(1, 3),
        )
        inputs = {"p": chance.choice(self.readable), "q": chance.choice(self.readable), "tag": "request.tag"}
        return self.add(model=f"m{number}", inputs=inputs, **fields)

    def add_combine(self):
        chance = self.chance
        method = chance.choice(["mean", "median", "vote"])
        members = chance.sample(self.readable, min(len(self.readable), 2 if method != "median" else 3))
        least = None if self.plain else chance.choice([None, 1])
        return self.add(combine={"method": method, "of": members, "minMembers": least})

    def add_cascade(self):
        chance, members = self.chance, []
        for _ in range(chance.randint(1, 2)):
            when = {"tensor": chance.choice(self.readable), "maxBelow": chance.choice([0, 8, 12, 99])}
            if chance.random() < 0.7:
                members.append(self.add_model(when=when))
            else:
                of = [self.add_model(), chance.choice(self.readable)]
                members.append(self.add(combine={"method": "mean", "of": of}, when=when))
        # A last member that cannot fail, since whether others ran would then depend on the other rows.
        return self.add(combine={"method": "fallback", "of": [*members, "request.x"], "minMembers": 1})

    def spec(self):
        steps = list(self.steps.values())
        self.chance.shuffle(steps)
        return {"steps": steps, "outputs": {name: name for name in self.outputs}}

    def evaluate(self, output, row, tag):
        @functools.cache
        def value(name):
            """None where a `when` leaves the row out."""
            if name == "request.x":
                return row
            step = self.steps[name]
            if "when" in step and max(value(step["when"]["tensor"])) >= step["when"]["maxBelow"]:
                return None
            if "model" in step:
                pairs = zip(value(step["inputs"]["p"]), value(step["inputs"]["q"]), strict=True)
                if name in self.fragile and tag == POISON:
                    raise Failed
                return [arithmetic(int(name[1:]), p, q) for p, q in pairs]
            combine, answers = step["combine"], []
            for member in combine["of"]:
                try:
                    answers.append(value(member))
                except Failed:
                    if not combine.get("minMembers"):
                        raise
            if not answers:
                raise Failed
            if combine["method"] == "fallback":
                return next(answer for answer in answers if answer is not None)
            if combine["method"] == "vote":
                return [sum(a.index(max(a)) == k for a in answers) / len(answers) for k in (0, 1)]
            join = statistics.mean if combine["method"] == "mean" else statistics.median
            return [join(column) for column in zip(*answers, strict=True)]

        return value(output)


async def check(case, endpoint, chance):
    """One request at some moment. Gives how it ended."""
    rows = [[chance.randrange(17), chance.randrange(17)] for _ in range(chance.randint(0, 7))]
    tag = chance.choice([0, 0, 0, POISON]) if rows else 0
    wanted = chance.sample(case.outputs, chance.randint(1, len(case.outputs)))
    await asyncio.sleep(chance.choice([0, 0, 0.05]))
    asking = call(endpoint, np.array(rows, np.float64).reshape(-1, 2), wanted, {"tag": tag})
    try:
        expected = {name: [case.evaluate(name, row, tag) for row in rows] for name in wanted}
    except Failed:
        with pytest.raises(ModelError, match=r"step 's\d+': poison"):
            await asking
        return "failed"
    response = await asking
    assert {name: array.tolist() for name, array in response.outputs.items()} == expected, case.steps
    return "short of members" if "missing_members" in response.parameters else "answered"


async def test_random_graphs_agree_with_a_plain_sequential_evaluation():
    outcomes = set()
    async with nothing_left():
        for seed in range(250):
            chance = random.Random(seed)
            case = Case(chance)
            endpoint = build(case.spec(), **case.models)
            outcomes.update(await asyncio.gather(*(check(case, endpoint, chance) for _ in range(8))))
    assert outcomes == {"answered", "short of members", "failed"}
