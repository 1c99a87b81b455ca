"""Runs rl-zoo's commands as ``python -m`` would, each in a fork that has the slow libraries imported already.

sb3_sca isn't among those: the commands have to find it themselves. Each line of input is a JSON list of a directory, a
module and its arguments, and is answered by the exit status. The command's output is left in that directory.
"""

import json
import multiprocessing
import os
import runpy
import sys

PRELOADED = "rl_zoo3.exp_manager", "torch._dynamo", "numba.np.arrayobj", "scipy.linalg", "onnxruntime", "pydantic"


def run(output_directory, module, *arguments):
    os.chdir(output_directory)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(stream.name.strip("<>"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in PRELOADED:
        __import__(name)
    assert "sb3_sca" not in sys.modules
    for line in sys.stdin:
        command = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
        command.start()
        command.join()
        print(command.exitcode, flush=True)
