"""Make a computation depend on its seed alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits


@contextmanager
def run_deterministically(seed: int) -> Iterator[None]:
    """Seed the global generators, which SB3 and some envs use, and run torch and BLAS on one thread, until exit.

    The thread count sets the order of their sums, and one thread is the fastest for networks this small.
    """
    thread_count = torch.get_num_threads()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    torch.set_num_threads(1)
    np.random.seed(seed % 2**32)
    random.seed(int(seed))
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), threadpool_limits(1):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(thread_count)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
