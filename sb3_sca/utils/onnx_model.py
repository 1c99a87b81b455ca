"""Trained networks as they are stored and run: in ONNX Runtime, which needs no torch and is faster on small batches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime

from sb3_sca.utils.arrays import Array

_CHUNK_SIZE = 2048  # rows per call, so that activations fit in the CPU cache


@dataclass(eq=False)
class OnnxModel:
    """A graph from (batch_size, n_inputs) float32 to one output, and the weights of its torch module."""

    graph: bytes
    weights: dict[str, Array] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxModel, (self.graph, self.weights)  # a session can't be pickled

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Array) -> Array:
        if len(inputs) <= _CHUNK_SIZE:
            return self._session.run(["output"], {"input": inputs})[0]
        return np.concatenate([self(inputs[i : i + _CHUNK_SIZE]) for i in range(0, len(inputs), _CHUNK_SIZE)])
