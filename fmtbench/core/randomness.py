"""The global generators, from which other people's code draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def rng_from_torch() -> np.random.Generator:
    """So that `torch.manual_seed` and workers' seeds govern what is drawn."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


@contextmanager
def seeded_globals(rng: np.random.Generator, *others: torch.Generator) -> Iterator[None]:
    """Their states are put back afterwards."""
    generators = (torch.default_generator, *others)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    python_seed, numpy_seed, torch_seed = rng.integers(2**32, size=3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    for generator in others:
        generator.manual_seed(generator.initial_seed() ^ torch_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
