"""Read the fields of PX4's ULog files, each with the timestamps of its own topic."""

import contextlib
import io
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from pyulog import ULog

from sb3_sca.logs.formats import LogFile
from sb3_sca.utils.arrays import Array

Topic = dict[str, Array]  # the values of each field
_MAX_MESSAGE_BYTES = 2**16
_SIMULATOR_PWM_RANGE = (1000, 2000)  # [µs] PX4's simulator ignores the PWM parameters


class _ExactReader(io.BufferedReader):
    """Raises ``EOFError`` on a short read."""

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        if len(content) != size:
            raise EOFError("the file ends within its definitions")
        return content


def _check_definitions(path: Path) -> None:
    """Reject the two kinds of damage on which pyulog never returns: a truncated definition, and a huge array."""
    with _ExactReader(io.FileIO(path)) as stream:
        message_formats = ULog(stream, parse_header_only=True).message_formats
    for message_format in message_formats.values():
        for _, array_size, field in message_format.fields:
            if array_size > _MAX_MESSAGE_BYTES:
                raise ValueError(f"the field {field!r} has {array_size} elements")


def _compute_motor_commands(path: Path, log: ULog, outputs: Topic) -> Topic:
    """Return ``actuator_motors`` for a log of PX4's mixer (1.13 and earlier), which only has pulse widths."""
    parameters = {name: value for name, value in log.initial_parameters.items() if isinstance(value, int | float)}
    if not {"PWM_MAIN_MIN", "PWM_MAIN_MAX"} <= parameters.keys() or parameters.get("DSHOT_CONFIG"):
        raise ValueError(
            f"{path} has no data in the topic 'actuator_motors', and no PWM_MAIN_MIN and PWM_MAIN_MAX that apply to "
            "its motors. Name `actuator_outputs.output[N]` in `log.actions`, with the outputs' `range`."
        )
    is_simulated = log.msg_info_dict.get("ver_hw") == "PX4_SITL"
    curvature = parameters.get("THR_MDL_FAC", 0.0)
    motors = {"timestamp": outputs["timestamp"]}
    for index in takewhile(lambda index: f"output[{index}]" in outputs, count()):
        limits = []
        for name in ("PWM_MAIN_MIN", "PWM_MAIN_MAX"):
            override = parameters.get(f"{name}{index + 1}", -1)
            limits.append(override if override > 0 else parameters[name])
        signal = np.interp(outputs[f"output[{index}]"], _SIMULATOR_PWM_RANGE if is_simulated else limits, (0, 1))
        motors[f"control[{index}]"] = curvature * signal**2 + (1 - curvature) * signal
    return motors


def _read_topics(path: Path, names: set[str]) -> dict[str, Topic]:
    """Return the topics ``names``, and their further instances as ``name.1`` and so on."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), path.open("rb") as stream:  # pyulog prints its warnings
            _check_definitions(path)
            log = ULog(stream, [*names, "actuator_outputs"])
    except Exception as error:  # pyulog doesn't validate the file, so damage raises arbitrary types
        raise ValueError(f"{path} isn't a readable ULog file: {type(error).__name__}: {error}.") from None
    topics = {
        f"{dataset.name}.{dataset.multi_id}" if dataset.multi_id else dataset.name: dataset.data
        for dataset in log.data_list
        if len(dataset.data.get("timestamp", ()))
    }
    if "actuator_motors" in names and "actuator_motors" not in topics and "actuator_outputs" in topics:
        topics["actuator_motors"] = _compute_motor_commands(path, log, topics["actuator_outputs"])
    if missing := sorted(names - {name.partition(".")[0] for name in topics}):
        raise ValueError(f"{path} has no data in the topic {missing[0]!r}. `ulog_info {path}` lists its topics.")
    return topics


class Px4Log(LogFile):
    """A column is called ``topic.field``, or ``topic.1.field`` in a topic's further instances."""

    def __init__(self, path: Path, column_names: Sequence[str]) -> None:
        if not column_names:
            raise ValueError(f"{path} is a ULog, so the task file needs a `log` section that names its topics' fields.")
        self.path = path
        self._topics = _read_topics(path, {name.partition(".")[0].casefold() for name in column_names})
        self._fields = {f"{topic}.{field}": (topic, field) for topic, data in self._topics.items() for field in data}
        self.numeric_columns = list(self._fields)

    def get_topic(self, name: str) -> str:
        return self._fields[name][0]

    def get_seconds(self, topic: str) -> Array:
        """Return the topic's times [s]: when a command was sent, or when a measurement was sampled."""
        data = self._topics[topic]
        is_sampled = "timestamp_sample" in data and data["timestamp_sample"].all() and "actuator" not in topic
        return np.maximum.accumulate(data["timestamp_sample" if is_sampled else "timestamp"] * 1e-6)

    def get_values(self, name: str) -> Array:
        topic, field = self._fields[name]
        with np.errstate(invalid="ignore"):  # a signaling NaN
            values = self._topics[topic][field].astype(float)
        if topic.startswith("actuator_motors") and field.startswith("control") and np.isfinite(values).any():
            values[np.isnan(values)] = 0.0  # NaN stops a motor. An output that is always NaN has no motor.
        return values

    def list_reset_counters(self, names: Sequence[str]) -> list[str]:
        """Return the columns that count the state estimator's resets, in the topics of the columns ``names``."""
        topics = {self.get_topic(name) for name in names}
        return [name for name in self._fields if name.endswith("reset_counter") and self.get_topic(name) in topics]
