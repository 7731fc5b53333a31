"""Runs the engine builder with TensorRT-RTX, which needs no GPU. RTX can abort, so this is a program."""

import pickle
import sys

import tensorrt_rtx_bindings as trt

sys.modules["tensorrt"] = trt
from edgeward.inference.backends.tensorrt import builder, plugins  # noqa: E402

action, jobs = sys.argv[1], pickle.load(sys.stdin.buffer)
for job in jobs:
    if action == "build":
        print("built", len(builder.build_engine(job.model, job.profile)))
    else:
        builder.LOGGER.min_severity = trt.Logger.INFO
        plugins.register_plugins(print)
        builder.parse_network(trt.Builder(builder.LOGGER), job.model)
