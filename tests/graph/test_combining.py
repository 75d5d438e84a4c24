"""Every `combine` method, its datatypes and its labels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from prometheus_client import REGISTRY

from ensemble_runtime.errors import LoadError, ModelError
from ensemble_runtime.tensors import DTYPES
from tests.graph.graphs import build, call, constant, model, now, only, tensor

pytestmark = pytest.mark.looptime


def combined(method, *members, **fields):
    return build({"combine": {"method": method, **fields}}, **dict(zip("abcde", members, strict=False)))


def voter(label, datatype="INT64", labels=None):
    return constant(label, f"y {datatype} batch", labels)


@pytest.mark.parametrize(("weights", "expected"), [(None, [0.4, 0.6]), ({"a": 3, "b": 1}, [0.3, 0.7])])
async def test_a_mean_is_weighted_and_its_members_overlap_in_time(weights, expected):
    members = constant([0.2, 0.8], seconds=0.1), constant([0.6, 0.4], seconds=0.1)
    started = now()
    assert_allclose(await only(combined("mean", *members, weights=weights)), [expected], rtol=1e-6)
    assert now() - started == pytest.approx(0.1)


async def test_a_member_of_no_weight_cannot_spoil_the_mean():
    endpoint = combined("mean", constant([np.nan, 1]), constant([2, 3]), weights={"a": 0, "b": 1})
    assert (await only(endpoint)).tolist() == [[2, 3]]


@pytest.mark.parametrize("values", [[1, 100, 3], [1, 100, 3, 4], [1, np.nan, 3], [np.inf, 2, 1]])
async def test_a_median_is_that_of_numpy(values):
    result = await only(combined("median", *(constant([value, 0]) for value in values)))
    assert_allclose(result, [[np.median(values), 0]])


@pytest.mark.parametrize(
    ("votes", "weights", "winner"),
    [
        ([5, 7, 7], None, 7),
        ([9, 7, 5], None, 9),
        ([1, 9, 7, 7, 9], None, 9),
        ([5, 7, 7], {"a": 3, "b": 1, "c": 1}, 5),
        ([5, 7, 7], {"a": 0.3, "b": 0.1, "c": 0.2}, 5),
    ],
)
async def test_a_vote_over_labels_gives_the_winner_and_a_tie_goes_to_the_earliest(votes, weights, winner):
    assert (await only(combined("vote", *map(voter, votes), weights=weights))).tolist() == [winner]


async def test_a_vote_takes_text():
    members = (voter(word, "BYTES") for word in (b"cat", b"dog", b"dog"))
    assert (await only(combined("vote", *members))).tolist() == [b"dog"]


async def test_a_vote_over_scores_gives_shares():
    members = constant([0.9, 0.1]), constant([0.4, 0.6]), constant([-5, -1]), constant([0, 1])
    assert (await only(combined("vote", *members))).tolist() == [[0.25, 0.75]]


async def test_scores_that_are_not_numbers_cast_no_vote():
    assert np.isnan(await only(combined("vote", constant([np.nan, 0]), constant([0, 1])))).all()


async def test_concat_joins_along_the_last_axis_and_keeps_the_labels():
    endpoint = combined("concat", constant([1, 2], labels="pq"), constant([3], "y FP32 batch 1", "r"))
    assert (await only(endpoint)).tolist() == [[1, 2, 3]]
    assert endpoint.signature.outputs == (tensor("y FP32 batch 3", labels=tuple("pqr")),)


async def test_all_gives_each_tensor_under_its_members_name():
    two = model(lambda x: (x, x.sum(1)), gives=["y FP32 batch 2", "sum FP32 batch"])
    outputs = (await call(combined("all", two, voter(4)))).outputs
    assert {name: a.tolist() for name, a in outputs.items()} == {"a.y": [[1, 2]], "a.sum": [3], "b.y": [4]}


async def test_members_with_several_outputs_join_name_by_name():
    a = model(lambda x: (x, x * 10), gives=["p FP32 batch 2", "q FP32 batch 2"])
    b = model(lambda x: (x * 30, x * 3), gives=["q FP32 batch 2", "p FP32 batch 2"])
    outputs = (await call(combined("mean", a, b))).outputs
    assert {name: a.tolist() for name, a in outputs.items()} == {"p": [[2, 4]], "q": [[20, 40]]}


@pytest.mark.parametrize(("other", "name"), [("y", "y"), ("z", "output")])
async def test_the_result_keeps_the_name_that_the_members_agree_on(other, name):
    endpoint = combined("mean", model(), model(gives=f"{other} FP32 batch 2"))
    assert list((await call(endpoint)).outputs) == [name]


async def test_a_request_tensor_can_be_a_member():
    steps = "steps: [{name: a, model: a}, {name: c, combine: {method: concat, of: [a, request.extra]}}]"
    assert (await only(build(steps, a=model()), extra=[[7, 8, 9]])).tolist() == [[1, 2, 7, 8, 9]]


@pytest.mark.parametrize(
    ("method", "first", "second", "datatype", "expected"),
    [
        ("mean", ("FP16", 60000), ("FP16", 60000), "FP16", [60000, 60000]),
        ("mean", ("FP16", 1), ("BF16", 2), "FP32", [1.5, 1.5]),
        ("mean", ("FP32", 1), ("FP64", 2), "FP64", [1.5, 1.5]),
        ("mean", ("UINT8", 255), ("UINT8", 254), "FP64", [254.5, 254.5]),
        ("mean", ("BOOL", 1), ("BOOL", 0), "FP64", [0.5, 0.5]),
        ("median", ("INT8", 127), ("INT8", 126), "FP64", [126.5, 126.5]),
        ("vote", ("UINT8", 200), ("INT8", -1), "INT16", [200, 200]),
        ("concat", ("BF16", 2**20), ("FP16", 0.5), "FP32", [2**20, 2**20, 0.5, 0.5]),
        ("concat", ("INT32", -1), ("INT64", 2**60 + 1), "INT64", [-1, -1, 2**60 + 1, 2**60 + 1]),
    ],
)
async def test_datatypes_widen_so_that_nothing_is_lost(method, first, second, datatype, expected):
    result = await only(combined(method, *(constant([v, v], f"y {t} batch 2") for t, v in (first, second))))
    assert (result.dtype, result.tolist()) == (DTYPES[datatype], [expected])


@pytest.mark.parametrize(
    ("method", "expected"), [("mean", 2.0), ("median", 2.0), ("vote", 1), ("fallback", 1)]
)
async def test_scalars_combine(method, expected):
    members = (model(lambda x, v=value: v, "x FP32 1 2", "y INT64") for value in (1, 3))
    result = await only(combined(method, *members, minMembers=1 if method == "fallback" else None))
    assert isinstance(result, np.ndarray) and result.tolist() == expected


async def test_nothing_broadcasts_when_free_sizes_turn_out_to_differ():
    members = constant([1], "y FP32 batch n"), constant([1, 2], "y FP32 batch n")
    with pytest.raises(ModelError, match=r"step 'combine'.*'a' gave \[1, 1\]; 'b' gave \[1, 2\]"):
        await call(combined("mean", *members))


@pytest.mark.parametrize(
    ("method", "expected"), [("mean", [0.6, 0.3, 0.1]), ("median", [0.6, 0.3, 0.1]), ("vote", [1, 0, 0])]
)
async def test_scores_align_by_label(method, expected):
    a = constant([0.7, 0.2, 0.1], "y FP32 batch 3", ["cat", "dog", "eel"])
    b = constant([0.4, 0.1, 0.5], "y FP32 batch 3", ["dog", "eel", "cat"])
    endpoint = combined(method, a, b)
    assert_allclose(await only(endpoint), [expected], rtol=1e-6)
    assert endpoint.signature.outputs[0].labels == ("cat", "dog", "eel")


async def test_class_numbers_align_by_label():
    members = voter(0, labels="pqr"), voter(0, labels="rpq"), voter(1, labels="qrp")
    assert (await only(combined("vote", *members))).tolist() == [2]


async def test_class_names_need_no_aligning():
    members = voter(b"p", "BYTES", "pq"), voter(b"q", "BYTES", "qp"), voter(b"q", "BYTES", "qp")
    assert (await only(combined("vote", *members))).tolist() == [b"q"]


async def test_identical_lists_pass_as_they_are_even_with_a_label_twice():
    members = (constant(row, "y FP32 batch 3", ["crane", "owl", "crane"]) for row in ([1, 2, 3], [3, 4, 5]))
    assert (await only(combined("mean", *members))).tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (["pqr", "pqs"], "'a' and 'b' have different labels: only 'a' has 'r', and only 'b' has 's'"),
        (["ppq", "qpp"], "repeat one"),
        (["pqr", "rqp", None], "give 'c' `labels` too"),
    ],
)
async def test_labels_that_cannot_be_aligned_fail_at_load(lists, message):
    with pytest.raises(LoadError, match=message):
        combined("mean", *(constant([1, 2, 3], "y FP32 batch 3", labels) for labels in lists))


@pytest.mark.parametrize(
    ("method", "first", "second", "message"),
    [
        ("mean", "FP32 batch 2", "FP32 batch 1", r"'a' gives FP32 \[batch, 2\]; 'b' gives FP32 \[batch, 1\]"),
        ("mean", "FP32 batch 2", "FP32 batch", "must match in shape"),
        ("mean", "FP32 batch n", "FP32 n batch", "must match in shape"),
        ("mean", "BYTES batch", "BYTES batch", "cannot join these datatypes"),
        ("concat", "FP32 batch 2", "INT64 batch 2", "cannot join these datatypes"),
        ("vote", "UINT64 batch", "INT64 batch", "cannot join these datatypes"),
        ("concat", "FP32 2 batch", "FP32 2 batch", "a last axis that is not `batch`"),
        ("vote", "FP32 batch", "FP32 batch", "a last axis that is not `batch`"),
        ("vote", "FP32 rows", "FP32 rows", "a last axis that is not `batch`"),
        ("vote", "FP32 batch 1", "FP32 batch 1", "two classes or more"),
    ],
)
async def test_members_that_do_not_fit_fail_at_load(method, first, second, message):
    with pytest.raises(LoadError, match=f"step 'combine': .*{message}"):
        combined(method, model(gives=f"y {first}"), model(gives=f"y {second}"))


async def test_a_member_that_disagrees_is_counted():
    def disagreed(member):
        labels = {"step": "combine", "member": member}
        return REGISTRY.get_sample_value("ensemble_disagreeing_rows_total", labels) or 0

    before = {member: disagreed(member) for member in "abc"}
    members = constant([1, 0], labels="pq"), constant([0, 1], labels="qp"), constant([0, 1], labels="pq")
    await call(combined("mean", *members), [[0, 0]] * 5)
    assert {member: disagreed(member) - before[member] for member in "abc"} == {"a": 0, "b": 0, "c": 5}
