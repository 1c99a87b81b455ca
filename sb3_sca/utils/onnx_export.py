"""Export torch modules to ONNX."""

import logging
import threading
import warnings

import torch
from torch import nn

from sb3_sca.utils.onnx_model import OnnxModel

_EXPORT_LOCK = threading.Lock()  # the exporter keeps global state


def to_onnx(module: nn.Module, inputs: dict[str, int], output: str) -> bytes:
    """Export ``module``, whose ``inputs`` are (batch_size, size) tensors with the given names and sizes."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it didn't find
    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"):
        batch = torch.export.Dim("batch")
        program = torch.onnx.export(
            module.eval(),
            tuple(torch.ones(2, size) for size in inputs.values()),
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=[{0: batch} for _ in inputs],
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for part in (*graph.graph.node, *graph.graph.value_info, *graph.graph.input, *graph.graph.output, graph.graph):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return graph.SerializeToString()


def export_onnx_model(module: nn.Module, n_inputs: int) -> OnnxModel:
    """Export a module with one input of (batch_size, ``n_inputs``), and keep a copy of its weights."""
    weights = {name: tensor.cpu().contiguous().numpy().copy() for name, tensor in module.state_dict().items()}
    return OnnxModel(to_onnx(module, {"input": n_inputs}, "output"), weights)
