"""Edits that turn the traced graph into the documented one. Importing this module needs the `onnx` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_sfod.errors import import_extra
from hf_sfod.exporting.onnx_modules import DETECTION_FIELDS, create_initial_detections
from hf_sfod.exporting.onnx_options import OnnxOptions
from hf_sfod.models.detector import CAP_GROWTH_FACTOR, MAX_CAP_SCALE

ir = import_extra("onnxscript", "onnx").ir
BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64


def _add_node(graph: Any, op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """Append a node, and return its output. An input that is not a value of the graph becomes a constant."""
    values = [
        value if isinstance(value, ir.Value) else _add_node(graph, "Constant", value=ir.tensor(np.asarray(value)))
        for value in inputs
    ]
    node = ir.node(op_type, values, attributes)
    graph.append(node)
    return node.outputs[0]


def _create_template(graph: Any, shape: Any) -> Any:
    return _add_node(graph, "ConstantOfShape", shape, value=ir.tensor(np.array([False])))


def _pop_input(graph: Any, name: str) -> Any:
    """Remove the input `name` from the graph's signature, and return it."""
    return graph.inputs.pop([value.name for value in graph.inputs].index(name))


def _set_outputs(graph: Any, values: Sequence[Any]) -> None:
    graph.outputs.clear()
    graph.outputs.extend(values)


def _pop_dependent_nodes(graph: Any, values: Sequence[Any]) -> list[Any]:
    """Remove and return the nodes that depend on `values`. The graph must be topologically sorted."""
    dependent_values, nodes = set(values), []
    for node in graph:
        if dependent_values.intersection(node.inputs):
            nodes.append(node)
            dependent_values.update(node.outputs)
    graph.remove(nodes)
    return nodes


def _repeat_with_higher_caps(graph: Any) -> None:
    """Move the nodes that depend on the caps into a Loop, which repeats them as `predict_batch` does."""
    outputs = list(graph.outputs)
    graph.outputs.clear()
    scale_template = _pop_input(graph, "cap_scale_template")
    if any(value.name == "previous_mask" for value in graph.inputs):
        previous_outputs = [_pop_input(graph, f"previous_{name}") for name in DETECTION_FIELDS]
        # The exporter reads the batch size from any input. Reading it from these would move the backbone into the loop.
        for node in (node for value in previous_outputs for node in value.consumers()):
            if node.op_type == "Shape" and node.attributes.get_int("end") == 1:
                node.replace_input_with(0, graph.inputs[0])
    else:
        previous_outputs = [ir.Value(type=output.type) for output in outputs]
    scale = ir.val("cap_scale", INT64, [1])
    body_inputs = [ir.val("iteration", INT64, []), ir.val("condition", BOOL, []), scale, *previous_outputs]
    body_nodes = _pop_dependent_nodes(graph, [scale_template, *previous_outputs])
    body = ir.Graph(body_inputs, [], nodes=body_nodes, name="detect_with_caps")
    scale_template.replace_all_uses_with(_create_template(body, scale))

    next_scale = _add_node(body, "Mul", scale, [CAP_GROWTH_FACTOR])
    is_truncated = outputs[-1]
    has_truncation = _add_node(body, "ReduceMax", _add_node(body, "Cast", is_truncated, to=INT64), keepdims=0)
    has_higher_scale = _add_node(body, "Squeeze", _add_node(body, "LessOrEqual", next_scale, [MAX_CAP_SCALE]))
    should_repeat = _add_node(body, "And", _add_node(body, "Cast", has_truncation, to=BOOL), has_higher_scale)
    _set_outputs(body, [should_repeat, next_scale, *outputs])

    batch_size = _add_node(graph, "Shape", graph.inputs[0], end=1)
    initial_detections, initial_values = create_initial_detections(1, 1), []
    for name in DETECTION_FIELDS:
        array = getattr(initial_detections, name).numpy()
        shape = _add_node(graph, "Concat", batch_size, np.array(array.shape[1:], np.int64), axis=0)
        initial_values.append(_add_node(graph, "Expand", array, shape))
    loop_inputs = [None, *(_add_node(graph, "Identity", value) for value in (True, [1])), *initial_values]
    loop = ir.node("Loop", loop_inputs, {"body": body}, num_outputs=1 + len(outputs))
    graph.append(loop)
    for loop_output, output in zip(loop.outputs[1:], outputs):
        loop_output.type = output.type
    _set_outputs(graph, loop.outputs[1:])
    # The row count changes between iterations, so no shape may be declared in the body.
    for value in (*previous_outputs, *(output for node in body for output in node.outputs)):
        value.shape = None


def _declare_value(value: Any, name: str, dtype: Any, shape: Sequence[int | str]) -> Any:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value


def _define_signature(graph: Any, options: OnnxOptions, row_count: int | str) -> None:
    """Give the graph its documented inputs and outputs."""
    boxes, scores, labels, mask, is_truncated = graph.outputs
    image_shape = [*(options.input_size or ("height", "width")), 3]
    leading_shape: list[int | str] = []
    if options.is_batched:
        leading_shape = [options.fixed_batch_size or "batch_size"]
        _declare_value(graph.inputs[0], "images", ir.DataType.UINT8, [*leading_shape, *image_shape])
        counts = _add_node(graph, "ReduceSum", _add_node(graph, "Cast", mask, to=INT64), [1], keepdims=0)
        row_outputs = [boxes, scores, labels]
        image_outputs = [
            _declare_value(counts, "num_detections", INT64, leading_shape),
            _declare_value(is_truncated, "is_truncated", BOOL, leading_shape),
        ]
    else:
        image = ir.val("image", ir.DataType.UINT8, image_shape)
        _pop_input(graph, "images").replace_all_uses_with(_add_node(graph, "Unsqueeze", image, [0]))
        graph.inputs.insert(0, image)
        *padded_rows, row_mask = (_add_node(graph, "Squeeze", value, [0]) for value in (boxes, scores, labels, mask))
        row_outputs = [_add_node(graph, "Compress", rows, row_mask, axis=0) for rows in padded_rows]
        image_outputs = []
    boxes, scores, labels = row_outputs
    _declare_value(boxes, "boxes", ir.DataType.FLOAT, [*leading_shape, row_count, 4])
    _declare_value(scores, "scores", ir.DataType.FLOAT, [*leading_shape, row_count])
    _declare_value(labels, "labels", INT64, [*leading_shape, row_count])
    _set_outputs(graph, [*row_outputs, *image_outputs])


def complete_graph(model: Any, options: OnnxOptions) -> None:
    """Edit the result of `trace_module` in place. `score_threshold` remains an input, for the verification."""
    graph, passes = model.graph, ir.passes.common
    input_names = [value.name for value in graph.inputs]
    row_count = "detections" if options.input_size is None else graph.outputs[0].shape[1]
    if "size_template" in input_names:
        _pop_input(graph, "size_template").replace_all_uses_with(_create_template(graph, graph.outputs.pop()))
        graph.sort()
    if "cap_scale_template" in input_names:
        _repeat_with_higher_caps(graph)
    _define_signature(graph, options, row_count)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # the exporter stores stack traces, with local paths


def fix_score_threshold(model: Any, score_threshold: float) -> None:
    """Replace the input `score_threshold` with a constant."""
    value = _pop_input(model.graph, "score_threshold")
    value.const_value = ir.tensor(np.array(score_threshold, np.float32), name=value.name)
    model.graph.register_initializer(value)
