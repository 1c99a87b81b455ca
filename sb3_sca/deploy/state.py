"""The ``state`` that ``Controller.predict`` takes and returns."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.utils.arrays import Array

_CHECKPOINT_INTERVAL = 128  # steps


class StepInput(NamedTuple):
    observations: Array  # (n_envs, n_observed)
    episode_start: Array  # (n_envs,)
    previous_actions: Array | None  # scaled


class LoopRunner(NamedTuple):
    """How a controller creates and steps the loop of a batch of envs."""

    make_loop: Callable[[int], AdaptiveLoop]
    step_loop: Callable[[AdaptiveLoop, StepInput], Array]
    shared_objects: Sequence[object]  # that a copy of a loop refers to, and doesn't copy

    def copy_loop(self, loop: AdaptiveLoop) -> AdaptiveLoop:
        return copy.deepcopy(loop, {id(shared): shared for shared in self.shared_objects})


@dataclass(eq=False)
class ControllerState:
    """The controller's memory of a batch of envs after one step. Like a recurrent policy's state, it is a value.

    Copying the filters in every step would take longer than the step. So the newest state owns the mutable ``loop`` and
    passes it to its successor. A state that is used again rebuilds it, by replaying ``inputs`` from ``checkpoint``.
    """

    critic_fingerprint: str
    actions: Array
    """The scaled actions that were returned with this state."""
    inputs: tuple[StepInput, ...]
    checkpoint: AdaptiveLoop | None = None
    """``None`` if ``inputs`` begin at the start of every env's episode."""
    loop: AdaptiveLoop | None = None

    def get_loop(self, runner: LoopRunner) -> AdaptiveLoop:
        if self.loop is None:
            loop = runner.copy_loop(self.checkpoint) if self.checkpoint else runner.make_loop(len(self.actions))
            for step_input in self.inputs:
                runner.step_loop(loop, step_input)
            self.loop = loop
        return self.loop

    def advance(self, runner: LoopRunner, observations: Array, episode_start: Array) -> ControllerState:
        """Return the state after one more step."""
        loop = self.get_loop(runner)
        self.loop = None
        step_input = StepInput(observations, episode_start, self.actions)
        actions = runner.step_loop(loop, step_input)
        if episode_start.all():
            return ControllerState(self.critic_fingerprint, actions, (step_input,), None, loop)
        if len(self.inputs) < _CHECKPOINT_INTERVAL:
            return ControllerState(self.critic_fingerprint, actions, (*self.inputs, step_input), self.checkpoint, loop)
        return ControllerState(self.critic_fingerprint, actions, (), runner.copy_loop(loop), loop)
