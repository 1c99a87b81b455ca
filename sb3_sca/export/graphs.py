"""Export the critic and the actor as ONNX graphs with the inputs ``state`` and ``eta``, in the plant's units."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import TensorProto, compose, helper

from sb3_sca.critic.critic import Critic
from sb3_sca.export.columns import NodeRecorder
from sb3_sca.export.tracing import trace_equilibrium_action, trace_features
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

if TYPE_CHECKING:
    from sb3_sca.policies.structured import StructuredPolicy


class GraphBuilder(NodeRecorder):
    """Combines traced preprocessing with stored ONNX graphs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.state = self.split_columns("state", model.n_state)
        self.eta = self.split_columns("eta", len(model.space))
        self._model = model
        self._subgraphs: list[onnx.ModelProto] = []

    def add_trace(self, tracer: Callable[[Model, Array, Array], Array]) -> str:
        """Record ``tracer(model, state, eta)``, and return the name of its output."""
        try:
            return self.concatenate(tracer(self._model, self.state, self.eta), self.state)
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            internal_directories = str(Path(__file__).parent), str(Path(np.__file__).parent)
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [frame for frame in frames if not frame.filename.startswith(internal_directories)]
            location = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
            task_name = self._model.task.name
            raise ValueError(f"The equations of {task_name} can't be exported{location}: {error}.") from None

    def add_subgraph(self, serialized: bytes, *inputs: str) -> str:
        """Connect ``inputs`` to a serialized ONNX model, and return the name of its output."""
        subgraph = compose.add_prefix(onnx.load_from_string(serialized), f"part{len(self._subgraphs)}/")
        self._subgraphs.append(subgraph)
        for source, target in zip(inputs, subgraph.graph.input, strict=True):
            self.nodes.append(helper.make_node("Identity", [source], [target.name]))
        self.nodes.extend(subgraph.graph.node)
        return subgraph.graph.output[0].name

    def serialize(self, tensor: str, output_name: str, output_shape: tuple[int, ...] = ()) -> bytes:
        """Return a model whose output is ``tensor``, (batch, *output_shape), without the nodes that it doesn't need."""
        nodes = []
        required = {output_name}
        for node in reversed([*self.nodes, helper.make_node("Identity", [tensor], [output_name])]):
            if required.intersection(node.output):
                nodes.append(node)
                required.update(node.input)
        weights = [weight for part in self._subgraphs for weight in part.graph.initializer if weight.name in required]

        shapes = {"state": self.state.shape, "eta": self.eta.shape, output_name: output_shape}
        *inputs, output = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name, shape in shapes.items()
        )
        opset = max(opset.version for part in self._subgraphs for opset in part.opset_import if not opset.domain)
        model = helper.make_model(
            helper.make_graph(nodes[::-1], output_name, inputs, [output], weights),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=max(part.ir_version for part in self._subgraphs),
        )
        onnx.checker.check_model(model)
        return model.SerializeToString()


def _get_critic(source: Critic | StructuredPolicy) -> Critic:
    return source if isinstance(source, Critic) else source.structured


def _has_discrete_actions(model: Model) -> bool:
    return getattr(model, "choices", None) is not None


def _check_actor_is_exportable(source: Critic | StructuredPolicy) -> None:
    model = _get_critic(source).model
    if _has_discrete_actions(model):
        raise ValueError(f"{model.task.name} has discrete actions, so only its critic can be exported.")
    if isinstance(source, Critic):
        if source.actor is None:
            raise ValueError("This critic has no stored actor. Export a trained structured policy.")
    elif source.improve != "actor":
        raise ValueError(
            f"This model acts by `improve: {source.improve}`, which is a search and not a network, so it has no actor "
            "to export. Export its critic file, deploy it with Controller, or train with `improve: actor`."
        )


def export_critic(critic: Critic) -> bytes:
    """Return a graph with the output ``cost_to_go``, β·J₀."""
    builder = GraphBuilder(critic.model)
    values = builder.add_subgraph(critic.network.graph, builder.add_trace(trace_features))
    return builder.serialize(values, "cost_to_go")


def export_actor(source: Critic | StructuredPolicy) -> bytes:
    """Return a graph with the output ``action``: the deterministic action of a policy or of a critic's actor."""
    _check_actor_is_exportable(source)
    critic = _get_critic(source)
    model = critic.model
    builder = GraphBuilder(model)
    if not critic.adapts:
        builder.eta = 0 * builder.eta + model.space.nominal  # η₀, as columns with the batch's size
    if critic.actor is None:
        scaled_action = builder.add_trace(trace_equilibrium_action)
    else:
        actor_inputs = builder.concatenate([*builder.state, *model.space.encode(builder.eta)], builder.state)
        scaled_action = builder.add_subgraph(critic.actor.graph, actor_inputs)
    if not isinstance(source, Critic):
        from sb3_sca.export.trained import export_trained_layers  # imports torch, which critic files don't need

        features = builder.add_trace(trace_features)
        scaled_action = builder.add_subgraph(export_trained_layers(source), features, scaled_action)

    columns = builder.split_columns(scaled_action, model.n_action)
    clipped = [np.minimum(np.maximum(column, -1.0), 1.0) for column in columns]  # a residual actor can exceed ±1
    action = builder.concatenate(model.unscale_action(np.array(clipped)), builder.state)
    return builder.serialize(action, "action", (model.n_action,))


def export_graphs(source: Critic | StructuredPolicy) -> dict[str, bytes]:
    """Return the ``critic`` graph, and the ``actor`` graph if ``source`` has an actor with continuous actions.

    :raises ValueError: If ``source`` is a policy that acts by lookahead, which no graph can reproduce.
    """
    critic = _get_critic(source)
    has_actor = source is not critic or critic.actor is not None
    actor_graph = {"actor": export_actor(source)} if has_actor and not _has_discrete_actions(critic.model) else {}
    return {"critic": export_critic(critic)} | actor_graph
