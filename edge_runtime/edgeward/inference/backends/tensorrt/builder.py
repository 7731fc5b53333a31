"""Builds an engine from a bundle's TensorRT graph. The graph's types set the engine's precisions."""

from typing import Any

import tensorrt as trt

from edgeward.base.errors import EdgewardError
from edgeward.inference.backends.tensorrt.job import ShapeRange

LOGGER = trt.Logger(trt.Logger.WARNING)


def parse_network(builder: Any, model: bytes) -> tuple[Any, Any]:
    """Parse the ONNX `model`. Return the network and the parser, which owns the network's weights."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse(model):
        raise EdgewardError(f"TensorRT cannot parse the model: {parser.get_error(0)}")
    return network, parser


def build_engine(model: bytes, profile: dict[str, ShapeRange]) -> bytes:
    """Return the serialised engine of the ONNX `model`, for the input shapes in `profile`."""
    builder = trt.Builder(LOGGER)
    network, _parser = parse_network(builder, model)
    optimization_profile = builder.create_optimization_profile()
    for input_index in range(network.num_inputs):
        name = network.get_input(input_index).name
        optimization_profile.set_shape(name, *profile[name])
    config = builder.create_builder_config()
    config.add_optimization_profile(optimization_profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 rounds float32 operands to a 10-bit mantissa
    config.max_aux_streams = 0  # a plugin must always receive the stream that pycuda created
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise EdgewardError("TensorRT cannot build the engine. The log has its reasons.")
    return bytes(engine)
