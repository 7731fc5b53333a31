"""Defines the fused operators in standard ONNX, for the `model.onnx` that any runtime can open.

The tensor names in these sources are written to bundles, so changing one changes a new bundle's version.
"""

from collections.abc import Collection

import onnx
import onnx.inliner
import onnx.parser

from edgeward_export.onnx_graph.tracing import OPSET
from edgeward_train.layers.operators import ONNX_DOMAIN

_HEADER = f'<domain: "{ONNX_DOMAIN}", opset_import: ["": {OPSET}]>'

# Computes each edge's row from `rowptr`: mark the end of each row, and take the cumulative sum of the marks.
_EDGE_ROWS = """
    zero = Constant <value_int = 0> ()
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [9223372036854775807]> ()
    pointers = Cast <to = 7> (rowptr)
    ends = Slice (pointers, second, last)
    targets = Shape (ends)
    edges = Shape (cols)
    slots = Add (edges, second)
    unmarked = Expand (first, slots)
    ones = Expand (second, targets)
    marks = ScatterElements <reduction = "add"> (unmarked, ends, ones)
    counted = CumSum (marks, zero)
    rows = Slice (counted, first, edges)
    row_column = Unsqueeze (rows, second)
"""


def _format_row_reduction(
    result: str, source: str, reduction: str = "add", initial_value: str = "0.0"
) -> str:
    """Return ONNX source that reduces the tensor `source` [edges, width] to `result` [targets, width]."""
    return f"""
    {result}_edge_shape = Shape ({source})
    {result}_width = Shape <start = 1> ({source})
    {result}_shape = Concat <axis = 0> (targets, {result}_width)
    {result}_start = ConstantOfShape <value = float[1] {{{initial_value}}}> ({result}_shape)
    {result}_index = Expand (row_column, {result}_edge_shape)
    {result} = ScatterElements <reduction = "{reduction}"> ({result}_start, {result}_index, {source})
    """


def _format_attention_function(name: str, has_bias: bool) -> str:
    inputs = "value, src_score, dst_score, rowptr, cols" + (", bias" if has_bias else "")
    return f"""{name} <slope> ({inputs}) => (out) {{
    {_EDGE_ROWS}
    from_source = Gather (src_score, cols)
    from_target = Gather (dst_score, rows)
    summed = Add (from_source, from_target)
    {"unbiased" if has_bias else "score"} = LeakyRelu <alpha: float = @slope> (summed)
    {"bias_column = Unsqueeze (bias, second) score = Add (unbiased, bias_column)" if has_bias else ""}
    {_format_row_reduction("top", "score", "max", "-1e30")}
    edge_top = Gather (top, rows)
    shifted = Sub (score, edge_top)
    raised = Exp (shifted)
    {_format_row_reduction("total", "raised")}
    edge_total = Gather (total, rows)
    share = Div (raised, edge_total)
    width = Shape <start = 1> (value)
    per_head = Div (width, top_width)
    positions = Squeeze (width)
    one = Constant <value_int = 1> ()
    columns = Range (zero, positions, one)
    head_of_column = Div (columns, per_head)
    column_share = Gather <axis = 1> (share, head_of_column)
    gathered = Gather (value, cols)
    messages = Mul (gathered, column_share)
    {_format_row_reduction("out", "messages")}
    }}"""


_FUNCTION_SOURCES = [
    f"""NeighbourSum (x, rowptr, cols, weight) => (out) {{
    {_EDGE_ROWS}
    gathered = Gather (x, cols)
    weight_column = Unsqueeze (weight, second)
    messages = Mul (gathered, weight_column)
    {_format_row_reduction("out", "messages")}
    }}""",
    _format_attention_function("NeighbourAttention", has_bias=False),
    _format_attention_function("BiasedNeighbourAttention", has_bias=True),
    """FeatureAttention (x, query, key, value) => (out) {
    third = Constant <value_ints = [2]> ()
    tokens = Unsqueeze (x, third)
    query_gain, query_shift = Split <num_outputs = 2> (query)
    key_gain, key_shift = Split <num_outputs = 2> (key)
    value_gain, value_shift = Split <num_outputs = 2> (value)
    scaled_q = Mul (tokens, query_gain)
    q = Add (scaled_q, query_shift)
    scaled_k = Mul (tokens, key_gain)
    k = Add (scaled_k, key_shift)
    scaled_v = Mul (x, value_gain)
    v = Add (scaled_v, value_shift)
    k_across = Transpose <perm = [0, 2, 1]> (k)
    scores = MatMul (q, k_across)
    shares = Softmax <axis = 2> (scores)
    v_column = Unsqueeze (v, third)
    mixed = MatMul (shares, v_column)
    out = Squeeze (mixed, third)
    }""",
]


def expand_fused_operators(traced: onnx.ModelProto, kept_op_types: Collection[str] = ()) -> onnx.ModelProto:
    """Return a copy of `traced` with standard operators for each fused one, except `kept_op_types`."""
    model = onnx.ModelProto()
    model.CopyFrom(traced)
    for node in model.graph.node:
        if (
            node.op_type == "NeighbourAttention"
            and len(node.input) == 6
            and node.op_type not in kept_op_types
        ):
            node.op_type = "BiasedNeighbourAttention"
    functions = (onnx.parser.parse_function(f"{_HEADER} {source}") for source in _FUNCTION_SOURCES)
    model.functions.extend(function for function in functions if function.name not in kept_op_types)
    model = onnx.inliner.inline_local_functions(model)
    used = {node.domain for node in model.graph.node}
    for opset in [opset for opset in model.opset_import if opset.domain not in used]:
        model.opset_import.remove(opset)
    return model
