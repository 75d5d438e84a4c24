"""The codec of records and answers, with no server."""

import asyncio
import base64
import json

import httpx
import numpy as np
import pytest

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.answers import encode_records
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.protocol.metadata import signature_from, tensor_metadata
from ensemble_runtime.protocol.predict import PredictCodec
from ensemble_runtime.protocol.records import Part, decode_records
from ensemble_runtime.requests.parts import infer_parts
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import strings
from tests.graph.graphs import broken, build, constant, model, nothing_left, now, tensor

JPEG = b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(range(250, 256)) * 20
IMAGE = tensor("x BYTES batch", media="image")
COLUMN = {"nullable": True, "takes_numbers": True}


def taking(*inputs):
    inputs = tuple(tensor(one) if isinstance(one, str) else one for one in inputs)
    return Signature(inputs, (tensor("y FP32 batch"),))


def read(taken, value):
    (part,) = decode_records(taking(taken), [{"x": value}], None)
    return part.inputs["x"].tolist()[0]


def answered(given, array, top=5):
    part = Part(range(len(array)), {}, is_whole=False)
    return [own["y"] for own in encode_records(Signature((), (given,)), [part], [{"y": array}], top)]


async def predict(endpoint, body, query="", content_type="application/json"):
    codec = endpoint.codec(PredictCodec)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = codec.decode(data, {"content-type": content_type}, query)
    return json.loads(codec.encode(await infer_parts(endpoint, request), request).data)


@pytest.mark.parametrize(
    ("taken", "value", "wanted"),
    [
        ("x INT64 batch", 2**63 - 1, 2**63 - 1),
        ("x UINT64 batch", str(2**64 - 1), 2**64 - 1),
        ("x INT8 batch", 3.0, 3),
        ("x INT64 batch 2", [2**60 + 1, 2.0], [2**60 + 1, 2]),
        ("x FP32 batch", " 1.5e3 ", 1500),
        ("x FP64 batch", 10**30, 1e30),
        ("x FP32 batch 1", 2, [2]),
        ("x FP32 batch 2", [[1, 2]], [1, 2]),
        ("x BOOL batch", 1, True),
        ("x BOOL batch", "False", False),
        (tensor("x FP64 batch", **COLUMN), True, 1),
        (tensor("x BYTES batch", **COLUMN), 3.0, b"3"),
        (tensor("x BYTES batch", nullable=True), None, b""),
        (tensor("x BYTES batch", nullable=True), float("nan"), b""),
        ("x BYTES batch", "data: the new oil", b"data: the new oil"),
        ("x BYTES batch", "aGk=", b"aGk="),
        ("x BYTES batch", "data:text/plain;charset=utf-8;base64,aGk=", b"hi"),
        (tensor("x BYTES batch", is_text=True), "data:;base64,aGk=", b"data:;base64,aGk="),
        (IMAGE, b"<svg/>", b"<svg/>"),
        ("x JSON batch", [1, {"a": None}], b'[1,{"a":null}]'),
    ],
)
def test_a_value_takes_the_models_datatype(taken, value, wanted):
    assert read(taken, value) == wanted


@pytest.mark.parametrize(
    ("taken", "value", "message"),
    [
        ("x INT8 batch", 128, "cannot hold 128"),
        ("x UINT8 batch 2", [200, -1], "cannot hold -1"),
        ("x INT64 batch", 1.5, "cannot hold 1.5"),
        ("x INT64 batch", 1e18, "cannot hold 1e"),
        ("x INT64 batch", None, "expected INT64, but got null"),
        ("x FP32 batch", 1e39, "cannot hold 1e"),
        ("x FP64 batch", 10**400, "so large a number"),
        ("x FP32 batch", True, "but got true"),
        ("x FP32 batch", "1,5", r"expected one value, but got the shape \[2\]"),
        ("x FP32 batch", "1_000", "but got '1_000'"),
        ("x FP32 batch", "", "but got ''"),
        ("x FP32 batch", {"a": 1}, "but got an object"),
        ("x BOOL batch", 2, "cannot hold 2"),
        ("x FP32 batch 2", [[1, 2], [3, 4]], "for several rows, send a list of objects"),
        ("x FP32 batch 2 -1", [[1, 2], [3]], "ragged"),
        (tensor("x BYTES batch", nullable=True), 1234, "put it in quotes"),
        ("x BYTES batch", None, "expected a string, but got null"),
        ("x BYTES batch", "data:;base64,a", "which is neither"),
        (IMAGE, "cat.jpg", "-F x=@FILE"),
        (IMAGE, "https://example.com/cat.jpg", "never fetches a URL"),
    ],
)
def test_a_value_that_would_change_is_refused(taken, value, message):
    with pytest.raises(InvalidError, match=f"input 'x'.*{message}"):
        read(taken, value)


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(JPEG),
        base64.urlsafe_b64encode(JPEG).rstrip(b"="),
        base64.encodebytes(JPEG).replace(b"\n", b"\r\n"),
        b"DATA:image/jpeg;base64," + base64.b64encode(JPEG),
    ],
)
def test_an_image_may_be_in_base64_in_a_record_and_on_v2(text):
    assert read(IMAGE, text.decode()) == JPEG
    for binary in (True, False):
        body = rest.encode_request(Request({"x": strings([text], [1])}, {}), binary)
        length = body.header_length and str(body.header_length)
        assert rest.decode_request(body.data, length, taking(IMAGE)).inputs["x"].tolist() == [JPEG]


def test_an_image_that_is_sent_carelessly_is_read_or_the_slip_is_named():
    codec = PredictCodec(taking(IMAGE))
    form = {"content-type": "application/x-www-form-urlencoded"}
    unescaped = base64.b64encode(JPEG + b"\xfb\xef\xbe" * 2)
    assert b"+" in unescaped
    assert codec.decode(b"x=" + unescaped, form, "").inputs["x"].tolist() == [base64.b64decode(unescaped)]
    with pytest.raises(InvalidError, match="--data-binary"):
        codec.decode(JPEG.replace(b"\0", b"\1"), form, "")
    misnamed = httpx.Request("POST", "http://localhost", files={"file": JPEG})
    with pytest.raises(InvalidError, match="unknown key 'file'; the inputs are 'x'"):
        codec.decode(misnamed.read(), misnamed.headers, "")


def test_an_error_in_a_long_list_names_its_row():
    records = [{"x": 1}] * 2000
    records[1500] = {"x": 1, "z": 2}
    with pytest.raises(InvalidError, match=r"^row 1500: unknown key 'z'; the inputs are 'x'$"):
        decode_records(taking("x FP32 batch"), records)


def test_a_long_list_is_one_call_for_each_shape():
    records = [{"x": [row] * (2 if row in (3, 1999) else 1)} for row in range(2000)]
    short, long = decode_records(taking("x INT32 length batch"), records)
    assert (long.places, long.inputs["x"].tolist()) == ([3, 1999], [[3, 1999], [3, 1999]])
    assert short.inputs["x"].tolist() == [short.places] == [sorted(set(range(2000)) - {3, 1999})]
    with pytest.raises(TooLargeError, match="separate calls"):
        decode_records(taking("x FP32 batch", "s INT32"), [{"x": 1, "s": row} for row in range(2000)])


def test_sparse_records_need_few_calls():
    names = [f"c{column}" for column in range(12)]
    signature = taking(*(tensor(f"{name} FP64 batch", default="", **COLUMN) for name in names))
    records = [{name: 1 for bit, name in enumerate(names) if row >> bit & 1} for row in range(2**12)]
    parts = decode_records(signature, records)
    assert len(parts) <= len(names)
    np.testing.assert_array_equal(parts[0].inputs["c1"][:4], [np.nan, np.nan, 1, 1])


def test_too_many_values_are_refused_before_they_become_objects(monkeypatch):
    monkeypatch.setattr(limits, "RECORD_VALUES", 100)
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    codec = PredictCodec(taking("x FP32 batch -1", "s BYTES batch"))
    form = {"content-type": "application/x-www-form-urlencoded"}
    for body in (b"[" + b"[]," * 60 + b"[]]", b"x=1,2,3" + b"&s=a" * 60, b"s=" + b"a" * 99 + b"&x=1,2" * 20):
        with pytest.raises(TooLargeError):
            codec.decode(body, form, "")


def test_scores_are_ranked_in_their_own_digits():
    labelled = tensor("y FP32 batch 3", labels=("crane", "owl", "crane"))
    scores = np.float32([[0.37, 0, 0.63], [np.nan, 1, np.nan], [np.nan] * 3])
    assert [(own["label"], list(own["scores"].items())) for own in answered(labelled, scores, 2)] == [
        ("crane", [("crane", 0.63), ("crane (0)", 0.37)]),
        ("owl", [("owl", 1), ("crane", None)]),
        (None, [("crane", None), ("owl", None)]),
    ]
    many = tensor("y FP16 batch 2 7", labels=tuple("abcdefg"))
    ((first, second),) = answered(many, np.float16([[range(7), range(7, 0, -1)]]))
    assert ("".join(first["scores"]), "".join(second["scores"])) == ("gfedc", "abcde")


def test_other_outputs_are_plain_values():
    assert answered(tensor("y INT64 batch", labels=("a", "b")), np.array([1, -1])) == ["b", -1]
    assert answered(tensor("y JSON batch"), strings(['{"a": [1]}', "null"], [2])) == [{"a": [1]}, None]
    assert answered(tensor("y FP32 batch 2"), np.float32([[0.1, 1], [np.nan, 2]]).T) == [[0.1, None], [1, 2]]


def test_a_client_gets_the_signature_from_the_metadata():
    signature = taking(
        IMAGE, tensor("z BYTES rows", default="", **COLUMN), tensor("j JSON -1 batch", optional=True)
    )
    sides = {side: list(map(tensor_metadata, getattr(signature, side))) for side in ("inputs", "outputs")}
    found = signature_from(json.loads(json.dumps(sides)))
    assert found == signature
    assert found.inputs[0].media == "image"


async def test_an_image_input_is_known_through_a_graph():
    members = {"a": model(takes="x BYTES batch"), "b": model(takes=IMAGE)}
    assert build({"combine": {"method": "mean"}}, **members).signature.inputs[0].media == "image"


async def test_a_long_body_is_read_as_a_short_one_is():
    endpoint = build({}, m=model(max_rows=10_000))
    records = [{"id": f"customer {row}", "x": [row, float("nan")]} for row in range(5000)]
    assert len(json.dumps(records)) > limits.LONG_STRINGS_BYTES
    assert await predict(endpoint, records) == [
        {"id": f"customer {row}", "y": [row, None]} for row in range(5000)
    ]
    with pytest.raises(InvalidError, match="not JSON in UTF-8"):
        await predict(endpoint, json.dumps(records).encode().replace(b"customer 4999", b"\xff"))


async def test_a_model_without_batch_takes_and_gives_whole_tensors():
    endpoint = build({}, m=model(lambda x: x.sum(0), takes="x FP32 n 2", gives="y FP32 2"))
    assert await predict(endpoint, {"x": [[1, 2], [3, 4]]}) == {"y": [4, 6]}
    assert await predict(endpoint, [{"x": [[1, 2]]}, {"x": [3, 4]}]) == [{"y": [1, 2]}, {"y": [3, 4]}]


async def test_an_unbatched_models_rows_are_still_records():
    endpoint = build({}, m=model(lambda x: x - x.min(), takes="x FP32 rows", gives="y FP32 rows"))
    assert await predict(endpoint, [{"x": 5}, {"x": 7}]) == [{"y": 0}, {"y": 2}]
    assert await predict(endpoint, {"x": [5, 7]}) == {"y": [0, 2]}


async def test_outputs_that_have_other_rows_come_whole():
    steps = "steps: [{name: cut, model: cut}, {name: m, model: m, inputs: {x: cut}}]"
    cut = model(lambda x: np.ones((int(x[0, 0]), 2)), takes="x FP32 rows 2", gives="y FP32 count 2")
    endpoint = build(steps, cut=cut, m=model())
    assert await predict(endpoint, [{"x": [2, 0]}, {"x": [0, 0]}]) == [{"y": [[1, 1], [1, 1]]}, {"y": []}]


async def test_each_member_keeps_its_own_default_for_a_key_that_some_records_leave_out():
    def member(default):
        takes = ["x FP32 batch", tensor("z FP32 batch", default=default)]
        return model(lambda x, z: x + z, takes=takes, gives="y FP32 batch")

    endpoint = build({"combine": {"method": "mean"}}, a=member(10), b=member(20))
    assert await predict(endpoint, [{"x": 1, "z": 1}, {"x": 1}]) == [{"y": 2}, {"y": 16}]


async def test_members_that_take_a_column_in_different_datatypes_keep_its_default():
    def member(datatype):
        takes = ["x FP32 batch", tensor(f"z {datatype} batch", default=10, **COLUMN)]
        return model(lambda x, z: x + z, takes=takes, gives="y FP32 batch")

    endpoint = build({"combine": {"method": "mean"}}, a=member("FP32"), b=member("INT64"))
    assert await predict(endpoint, [{"x": 1, "z": 1}, {"x": 1}]) == [{"y": 2}, {"y": 11}]


async def test_an_answer_names_the_members_that_a_quorum_went_without():
    endpoint = build({"combine": {"method": "mean", "minMembers": 1}}, a=constant([1, 2]), b=broken())
    assert await predict(endpoint, {"x": [0, 0]}) == {"y": [1, 2], "missing_members": ["b"]}


async def test_an_id_is_echoed_unless_the_model_has_that_name():
    plain = build({}, m=model())
    assert await predict(plain, {"x": [1, 2], "id": 10**30}) == {"id": 10**30, "y": [1, 2]}
    takes = build({}, m=model(lambda id: id, takes="id INT64 batch", gives="y INT64 batch"))
    assert await predict(takes, {"id": 4}) == {"y": 4}
    gives = build({}, m=model(gives="id FP32 batch 2"))
    assert await predict(gives, {"x": [1, 2]}) == {"id": [1, 2]}
    with pytest.raises(InvalidError, match="unknown key 'id'"):
        await predict(gives, {"x": [1, 2], "id": 1})


async def test_records_and_tensors_share_a_pass():
    passes = []
    endpoint = build({}, m=model(lambda x: passes.append(len(x)) or x, seconds=0.01))
    tensors = Request({"x": np.float32([[1, 2]])}, {})
    await asyncio.gather(
        predict(endpoint, {"x": [3, 4]}), endpoint.infer(tensors), predict(endpoint, [{"x": [5, 6]}])
    )
    assert passes == [3]


@pytest.mark.looptime
async def test_a_failing_call_ends_the_others_of_its_list():
    def forward(x):
        if x.shape[1] == 1:
            raise InvalidError("too short")
        return x

    endpoint = build({}, m=model(forward, takes="x FP32 batch n", gives="y FP32 batch n", seconds=1))
    began = now()
    async with nothing_left():
        with pytest.raises(InvalidError, match="too short"):
            await predict(endpoint, [{"x": [0] * length} for length in range(1, 50)])
    assert now() - began < 3  # of the 49 that all would take


def test_the_limit_on_ranked_scores_is_for_all_the_calls_of_a_list(monkeypatch):
    monkeypatch.setattr(limits, "RECORD_VALUES", 8)
    signature = Signature((), (tensor("y FP32 batch 3", labels=("a", "b", "c")),))
    parts = [Part([0, 1], {}, is_whole=False), Part([2, 3], {}, is_whole=False)]
    outputs = [{"y": np.ones((2, 3), np.float32)}] * 2
    assert len(encode_records(signature, parts, outputs, top=2)) == 4
    with pytest.raises(TooLargeError, match="top 3 classes of 4 rows"):
        encode_records(signature, parts, outputs, top=3)
