"""Makes the ONNX files for infinity, in its own virtual environment. Usage: MODEL_FOLDER NEW_FOLDER."""

import shutil
import sys
import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import onnx_export_from_model
from optimum.onnxruntime import OptimizationConfig, ORTOptimizer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

source, target = map(Path, sys.argv[1:])
with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
    exported, made = Path(scratch, "exported"), Path(scratch, "made")
    kind = AutoModel if (source / "modules.json").exists() else AutoModelForSequenceClassification
    # The optimiser can fuse attention only in its older form.
    onnx_export_from_model(kind.from_pretrained(source, attn_implementation="eager"), exported)
    AutoTokenizer.from_pretrained(source).save_pretrained(exported)
    settings = OptimizationConfig(optimization_level=99)  # as infinity has it
    ORTOptimizer.from_pretrained(exported).optimize(settings, made / "onnx", file_suffix="")
    shutil.copytree(made / "onnx", made / "int8", ignore=shutil.ignore_patterns("*.onnx"))
    quantize_dynamic(
        made / "onnx/model.onnx",
        made / "int8/model_quantized.onnx",
        per_channel=True,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    made.rename(target)
