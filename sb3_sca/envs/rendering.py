"""Draw one simulated plant. Matplotlib is slow to import, so it is imported on first use."""

from typing import Any

import numpy as np

from sb3_sca.models.compiled.simulator import Simulator
from sb3_sca.utils.arrays import Array

_FIGURE_SIZE = (6.4, 3.2)  # [in]
_STEPS_PER_FRAME = 10


def render_frame(simulator: Simulator, env_index: int) -> Array:
    """Return a (320, 640, 3) image."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    model = simulator.model
    state = simulator.states[[env_index]]
    eta = simulator.scheduler.eta[[env_index]]
    figure = Figure(figsize=_FIGURE_SIZE, dpi=100)
    if model.plant.draw:
        n_plant_state = model.n_state - model.n_reference
        model.plant.draw(figure, state[0, :n_plant_state], state[0, n_plant_state:], model.parameters(eta)[0])
    else:
        errors = model.tracking_errors(state, model.space.encode(eta))[0]
        axes = figure.subplots()
        axes.barh(list(model.tracked_coordinates), errors)
        axis_limit = 10 ** np.ceil(np.log10(max(np.abs(errors).max(), 1.0)))
        axes.set(xlim=(-axis_limit, axis_limit), xlabel=f"tracking error {model.plant.tracked_unit}")
    title = ", ".join(f"{name} {value:.3g}" for name, value in simulator.scheduler.named[env_index].items())
    figure.suptitle(title, fontsize=9)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3].copy()


class Window:
    """A Matplotlib window that displays the first env of a simulator."""

    def __init__(self) -> None:
        self._image: Any = None

    def show_frame(self, simulator: Simulator) -> None:
        from matplotlib import pyplot

        if simulator.episode_steps[0] % _STEPS_PER_FRAME != 1:
            return
        if self._image is None:
            self._image = pyplot.figure(figsize=_FIGURE_SIZE).figimage(render_frame(simulator, 0))
        self._image.set_data(render_frame(simulator, 0))
        if self._image.figure.canvas.required_interactive_framework:
            pyplot.pause(0.001)

    def close(self) -> None:
        if self._image is not None:
            from matplotlib import pyplot

            pyplot.close(self._image.figure)
            self._image = None
