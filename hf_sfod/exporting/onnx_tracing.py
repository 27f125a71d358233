"""Run torch's ONNX exporter, with the translations that it lacks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hf_sfod.errors import import_extra
from hf_sfod.exporting.onnx_modules import InferenceModule

OPSET = 18


def _translate_nms_mask(boxes: Any, scores: Any, iou_threshold: float, max_count: Any) -> Any:
    """The ONNX form of `compute_nms_mask`."""
    onnxscript = import_extra("onnxscript", "onnx")
    op, ir = onnxscript.opset18, onnxscript.ir
    max_count = op.Constant(value_ints=[max_count]) if isinstance(max_count, int) else op.Reshape(max_count, [1])
    thresholds = [op.Constant(value_floats=[value]) for value in (iou_threshold, torch.finfo(torch.float32).min)]
    selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), max_count, *thresholds)
    indices = op.Gather(selected, [0, 2], axis=1)  # the columns are the image, the class and the box
    ones = op.ConstantOfShape(op.Shape(indices, end=1), value=ir.tensor([1.0], dtype=ir.DataType.FLOAT))
    return op.Cast(op.ScatterND(op.ConstantOfShape(op.Shape(scores)), indices, ones), to=ir.DataType.BOOL)


def _translate_where(condition: Any, first: Any, second: Any) -> Any:
    """`torch.where`. ONNX Runtime does not implement Where for booleans."""
    onnxscript = import_extra("onnxscript", "onnx")
    op = onnxscript.opset18
    if first.dtype != onnxscript.ir.DataType.BOOL:
        return op.Where(condition, first, second)
    return op.Or(op.And(condition, first), op.And(op.Not(condition), second))


def _translate_stable_sort(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """`torch.sort(stable=True)`. TopK orders equal values by index."""
    op = import_extra("onnxscript", "onnx").opset18
    return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending, sorted=True)


def _translate_is_all_true(condition: Any) -> Any:
    """The operand of transformers' run-time assertions, which the exporter removes, leaving this result unused."""
    onnxscript = import_extra("onnxscript", "onnx")
    op, data_type = onnxscript.opset18, onnxscript.ir.DataType
    return op.Cast(op.ReduceMin(op.Cast(condition, to=data_type.INT64), keepdims=False), to=data_type.BOOL)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about its internals. The verification shows whether the graph is correct."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def trace_module(module: InferenceModule) -> Any:
    """Return the `onnx_ir.Model` of `module.forward`."""
    inputs, dynamic_axes = module.create_example_inputs()
    dynamic_shapes = {name: dict.fromkeys(dynamic_axes.get(name, []), torch.export.Dim.DYNAMIC) for name in inputs}
    with _silence_exporter():
        program = torch.onnx.export(
            module,
            (),
            kwargs={"inputs": inputs},
            dynamo=True,
            opset_version=OPSET,
            input_names=list(inputs),
            dynamic_shapes={"inputs": dynamic_shapes},
            custom_translation_table={
                torch.ops.hf_sfod.compute_nms_mask.default: _translate_nms_mask,
                torch.ops.aten._is_all_true.default: _translate_is_all_true,
                torch.ops.aten.sort.stable: _translate_stable_sort,
                torch.ops.aten.where.self: _translate_where,
            },
            verbose=False,
        )
    assert program is not None
    return program.model
