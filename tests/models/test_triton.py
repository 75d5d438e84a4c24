"""A model.py of Triton's Python backend, as `format: triton` runs it."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.batching.whole_requests import WholeRequestBatcher
from ensemble_runtime.errors import InvalidError, LoadError, ModelError, UnavailableError
from tests.batching.stubs import ask, results
from tests.models.loading import load
from tests.models.triton_models import write
from tests.serving import serve, service

X = 'input { name: "x" data_type: TYPE_FP32 dims: -1 }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: -1 }'
TEXT = 'output { name: "y" data_type: TYPE_STRING dims: 1 }'
BATCHED = f"{X} {Y} max_batch_size: 4 dynamic_batching {{}}"
COUNTS = "def respond(self, request, x): return answer(np.float32([[self.count]]))"


async def queue(folder, **fields):
    runner = await load(folder, **fields)
    return WholeRequestBatcher("m", runner, Policy(), runner.whole_requests)


async def answers(folder, *requests, **fields):
    front = await queue(folder, **fields)
    return await results(*(ask(front, x) for x in requests))


@pytest.mark.parametrize(
    ("config", "counts"),
    [
        (BATCHED, [2, 2, 1]),
        (BATCHED.replace("dims: -1", "dims: -1 allow_ragged_batch: true", 1), [3, 3, 3]),
        (f"{X} {Y} max_batch_size: 4", [1, 1, 1]),
    ],
)
async def test_requests_share_a_call_of_execute_only_where_they_would_in_triton(tmp_path, config, counts):
    got = await answers(write(tmp_path, config, COUNTS), [[1]], [[2], [3]], [[4, 5]])
    assert got == [[[count]] for count in counts]


async def test_a_model_may_use_the_older_module_the_numbers_of_types_and_an_event_loop(tmp_path):
    methods = """
    def initialize(self, args):
        import asyncio
        self.loop = asyncio.get_event_loop()

    def respond(self, request, x):
        import c_python_backend_utils as compiled
        assert pb.triton_to_numpy_type(9) is np.int64 and pb.triton_to_numpy_type("TYPE_FP32") is None
        numbers = [request.inputs()[0].triton_dtype(), *map(pb.numpy_to_triton_type, [np.bool_, np.bytes_])]
        return compiled.InferenceResponse([compiled.Tensor("y", np.float32([numbers]))])
    """
    assert await answers(write(tmp_path, BATCHED, methods), [[1]]) == [[[11, 1, 13]]]


async def test_a_request_above_max_batch_size_is_refused(tmp_path):
    with pytest.raises(InvalidError, match="5 rows are more than its max_batch_size of 4"):
        ask(await queue(write(tmp_path, BATCHED)), [[1]] * 5)


async def test_an_error_fails_its_own_request_with_the_status_of_its_code(tmp_path):
    methods = """
    def respond(self, request, x):
        codes = {1: [], 2: [pb.TritonError.INVALID_ARG], 3: [pb.TritonError.UNAVAILABLE]}.get(x.item())
        return answer(x) if codes is None else pb.InferenceResponse(error=pb.TritonError("no", *codes))
    """
    *errors, good = await answers(write(tmp_path, BATCHED, methods), [[1]], [[2]], [[3]], [[4]])
    assert [type(error) for error in errors] == [ModelError, InvalidError, UnavailableError]
    assert (str(errors[0]), good) == ("model 'm': no", [[4]])


@pytest.mark.parametrize(
    ("methods", "told"),
    [
        ("def respond(self, r, x): raise pb.TritonModelException('no')", "TritonModelException: no"),
        ("def execute(self, requests): return []", "0 response(s) for 1 request(s)"),
        ("def execute(self, requests): pass", "must return a list"),
        ("def respond(self, r, x): return answer(np.array([b'a']))", "expected FP32"),
        ("def respond(self, r, x): return pb.InferenceResponse([pb.Tensor('Y', x)])", "it returned 'Y'"),
        ("def respond(self, r, x): getattr(r, 'exec')()", "calls other models"),
        ("def respond(self, r, x): r.parameters()", "a request's parameters"),
    ],
)
async def test_a_faulty_execute_gets_a_message(tmp_path, methods, told):
    (error,) = await answers(write(tmp_path, BATCHED, methods), [[1]])
    assert isinstance(error, ModelError) and told in str(error)


async def test_initialize_gets_the_newest_version_and_the_configuration(tmp_path):
    config = f'{X} {TEXT} parameters {{ key: "k" value {{ string_value: "v" }} }}'
    methods = (
        "def respond(self, r, x): return answer(np.array([json.dumps([self.args, self.dir])], object))\n"
    )
    methods += "dir = pb.get_model_dir()"
    for version in (2, 10):
        folder = write(tmp_path / "my_model", config, methods, version)
    for options, version in (({}, "10"), ({"version": 2}, "2")):
        ((text,),) = await answers(folder, [1], options=options)
        args, model_dir = json.loads(text)
        assert model_dir == f"{args['model_repository']}/{args['model_version']}" == str(folder / version)
    assert (args["model_name"], args["model_instance_kind"]) == ("my_model", "CPU")
    seen = json.loads(args["model_config"])
    assert (seen["max_batch_size"], seen["parameters"]) == (0, {"k": {"string_value": "v"}})
    assert seen["input"][0].items() >= {"data_type": "TYPE_FP32", "dims": [-1], "optional": False}.items()


async def test_auto_complete_config_stands_in_for_the_file(tmp_path):
    methods = """
    @staticmethod
    def auto_complete_config(config):
        assert config.as_dict()["input"] == []
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        config.set_max_batch_size(2)
        config.set_dynamic_batching()
        return config
    """
    folder = write(tmp_path, None, textwrap.dedent(methods) + COUNTS)
    assert await answers(folder, [[1]], [[1]], [[1]]) == [[[2]], [[2]], [[1]]]


async def test_the_manifest_may_choose_outputs_and_give_them_an_activation(tmp_path):
    folder = write(tmp_path, f'{X} {Y} output {{ name: "z" data_type: TYPE_FP32 dims: 1 }}')
    front = await queue(folder, outputs=[{"name": "y", "activation": "sigmoid"}])
    assert [tensor.name for tensor in front.signature.outputs] == ["y"]
    assert await results(ask(front, [0])) == [[0.5]]


async def test_a_folder_for_another_backend_is_refused_by_name(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.plan").touch()
    (tmp_path / "config.pbtxt").write_text(BATCHED)
    with pytest.raises(LoadError, match="TensorRT backend"):
        await load(tmp_path)


async def test_reshape_is_applied_on_the_way_in_and_out(tmp_path):
    config = BATCHED.replace("dims: -1", "dims: 1 reshape { shape: [] }")
    methods = "def respond(self, request, x): return answer(x * x.ndim)"
    assert await answers(write(tmp_path, config, methods), [[3], [4]]) == [[[3], [4]]]


async def test_an_output_of_objects_is_sent_as_their_text_whatever_its_declared_shape(tmp_path):
    methods = "def respond(self, r, x): return answer(np.array([[1, None, b'\\xff', '\\xe9']], object))"
    got = await answers(write(tmp_path, f"{X} {TEXT}", methods), [1])
    assert got == [[[b"1", b"None", b"\xff", "\xe9".encode()]]]


async def test_a_model_may_change_its_input_and_reuse_its_output(tmp_path):
    methods = """
    kept = np.zeros(1, np.float32)
    def respond(self, request, x):
        x += 1
        self.kept[:] = x
        return answer(self.kept)
    """
    x = np.float32([1])
    assert await answers(write(tmp_path, f"{X} {Y}", methods), {"x": x}, [5]) == [[2], [6]]
    assert x == 1


async def test_torch_works_through_dlpack_with_the_settings_that_initialize_made(tmp_path):
    methods = """
    def initialize(self, args):
        import torch
        torch.set_grad_enabled(False)
        self.weight = torch.nn.Parameter(torch.tensor(2.0))

    async def execute(self, requests):
        from torch.utils.dlpack import from_dlpack, to_dlpack
        y = from_dlpack(requests[0].inputs()[0].to_dlpack()) * self.weight
        assert not y.requires_grad
        halved = from_dlpack(pb.Tensor.from_dlpack("h", to_dlpack(y.bfloat16())))
        y = from_dlpack(pb.Tensor.from_dlpack("y", halved.float()))
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", to_dlpack(y))])]
    """
    assert await answers(write(tmp_path, f"{X} {Y}", methods), [1, 2]) == [[2, 4]]


async def test_each_instance_is_an_object_of_its_own(tmp_path):
    methods = """
    def respond(self, request, x):
        import meeting
        meeting.barrier.wait(30)
        return answer(np.array([self.args["model_instance_name"]], object))
    """
    folder = write(tmp_path / "pair", f"{X} {TEXT}", methods)
    (folder / "1/meeting.py").write_text("import threading\nbarrier = threading.Barrier(2)")
    assert sorted(await answers(folder, [1], [1], instances=2)) == [[b"pair_0_0"], [b"pair_0_1"]]


async def test_each_model_imports_its_own_files(tmp_path):
    methods = """
    import in_version, in_model
    from . import in_version as relative
    def respond(self, r, x): return answer(np.float32([self.in_version.N, self.in_model.N, self.relative.N]))
    """
    fronts = []
    for number in (1, 2):
        folder = write(tmp_path / f"m{number}", f"{X} {Y}", methods)
        for file in ("1/in_version.py", "in_model.py"):
            (folder / file).write_text(f"N = {number}")
        fronts.append(await queue(folder))
    assert await results(*(ask(front, [0]) for front in fronts)) == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("config", "methods", "fields", "told"),
    [
        (f"{X} {Y} sequence_batching {{}}", "", {}, "sequence model.*`remote` step"),
        (f"{X} {Y} model_transaction_policy {{ decoupled: true }}", "", {}, "decoupled.*`remote` step"),
        ('platform: "tensorrt_plan"', "", {}, "TensorRT.*`remote` step"),
        (BATCHED, "def ask(self): pb.InferenceRequest().exec()", {}, "other models.*`remote` step"),
        (BATCHED, "def initialize(self, args): pb.load_model('a')", {}, "other models.*`remote` step"),
        (
            BATCHED,
            "def auto_complete_config(c): c.set_model_transaction_policy({'decoupled': True})",
            {},
            "decoupled",
        ),
        (
            BATCHED,
            "def auto_complete_config(c): c.add_input({'name': 'x', 'data_type': 'TYPE_FP32', 'dims': [2]})",
            {},
            "'x' has another dims",
        ),
        (BATCHED, "import absent", {}, r"'absent' \(line 19 of model.py\); add it to `requirements`"),
        ("ensemble_scheduling {}", "", {}, "import-triton"),
        ('backend: "onnxruntime"', "", {}, "point `uri` at 1/model.onnx"),
        (X, "", {}, "lists its inputs and outputs"),
        (BATCHED, "", {"options": {"version": 2}}, "no version 2; it has '1'"),
        (BATCHED, "", {"inputs": [{"name": "z"}]}, "has no 'z'"),
        (BATCHED, "", {"inputs": [{"name": "x", "shape": ["batch", -1]}]}, "remove `batch`"),
    ],
)
async def test_what_cannot_run_is_refused_at_load(tmp_path, config, methods, fields, told):
    with pytest.raises(LoadError, match=told):
        await load(write(tmp_path, config, methods), **fields)


def test_an_optional_input_may_be_left_out_by_the_caller_or_by_a_step(tmp_path):
    config = f'{BATCHED} input {{ name: "scale" data_type: TYPE_FP32 dims: 1 optional: true }}'
    methods = """
    def respond(self, request, x):
        scale = pb.get_input_tensor_by_name(request, "scale")
        return answer(x + 1 if scale is None else x * scale.as_numpy())
    """
    spec = {
        "models": [{"name": "m", "uri": str(write(tmp_path, config, methods))}],
        "steps": [{"name": "a", "model": "m"}, {"name": "b", "model": "m", "inputs": {"x": "a.y"}}],
    }
    x = np.float32([[2]])
    with serve(service(spec), split=True) as served:
        assert served.infer({"x": x})["y"] == 4
        assert served.infer({"x": x, "scale": np.float32([[10]])})["y"] == 21
        inputs = served.http.get(f"{served.model_url}/config").json()["input"]
    assert {tensor["name"]: tensor["optional"] for tensor in inputs} == {"x": False, "scale": True}


@pytest.mark.parametrize("split", [False, True])
def test_concurrent_callers_share_calls_and_each_gets_its_own_answer(tmp_path, split):
    methods = """
    def initialize(self, args):
        family = pb.MetricFamily(name="own_sizes", description="", kind=pb.MetricFamily.HISTOGRAM)
        self.sizes = family.Metric(labels={"model": "m"}, buckets=[1, 2])
        self.seen = pb.MetricFamily("own_seen", "", pb.MetricFamily.COUNTER).Metric(labels={})

    def respond(self, request, x):
        self.sizes.observe(x.item())
        self.seen.increment(1)
        return answer(np.full((1, int(x.item())), self.count, np.float32))
    """
    model = {"name": "m", "uri": str(write(tmp_path, BATCHED, methods)), "batching": {"maxQueueDelay": "50s"}}
    with serve(service({"models": [model]}), split) as served, ThreadPoolExecutor(4) as callers:
        got = callers.map(lambda n: served.infer({"x": np.float32([[n]])})["y"].tolist(), range(1, 5))
        assert list(got) == [[[4] * n] for n in range(1, 5)]
        assert served.batches("m") == (1, 4)
        assert (served.metric("own_seen"), served.metric("own_sizes_bucket", le="2.0")) == (4, 2)
