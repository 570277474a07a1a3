"""The kernels that check no bounds, against those that compute in the plain way."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fmtbench.core import libc
from fmtbench.transforms.actions import Scale
from fmtbench.transforms.cpu import render, resample
from fmtbench.transforms.cpu.vectors import SHUFFLES_BYTES


def fenced(array):
    """A copy that ends where the process's memory does, so that any overrun crashes."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    closed = mmap.MAP_PRIVATE | mmap.MAP_ANON | libc.MAP_FIXED
    libc.mmap(memory.ctypes.data + room, mmap.PAGESIZE, 0, closed, -1)
    copy = memory[room - array.nbytes : room].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def resized(image, box, size, rows, columns, support, exact):
    channels = image.shape[2]
    out = fenced(np.zeros((len(rows), len(columns) * channels), np.uint8))
    source = fenced(image.reshape(len(image), -1))
    resample.resize(source, channels, *box, *size, rows, columns, support, exact, out)
    return out.astype(int)


@given(st.data())
@settings(max_examples=150)
def test_fixed_point_agrees_with_floats(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    height, width = (int(2 ** rng.uniform(0, most)) for most in (7, 10))
    size, channels = rng.integers((1, 22), (20, 90)), rng.choice([1, 2, 3, 3, 3, 4, 9, 16, 17])
    top, left = rng.integers((height, width)) * data.draw(st.booleans())
    box, support = (top, left, height - top, width - left), data.draw(st.integers(1, 3))
    orders = [np.arange(size[1]), np.arange(size[1])[::-1], rng.integers(-1, size[1], 70)]
    chosen = np.arange(size[0]), data.draw(st.sampled_from(orders)).copy()
    noise = rng.integers(0, 256, (height, width, channels), np.uint8)
    quick, exact = (resized(noise, box, size, *chosen, support, each) for each in (False, True))
    assert np.abs(quick - exact).max() <= 2 and np.abs(quick - exact).mean() < 0.3
    for level in (0, 1, 200, 255):
        plain = np.full_like(noise, level)
        assert (resized(plain, box, size, *chosen, support, False) == level).all()


@pytest.mark.skipif(not SHUFFLES_BYTES, reason="this processor resizes in floats")
@pytest.mark.parametrize("support", [1, 2, 3])
def test_fixed_point_does_not_darken_or_brighten(support):
    noise, each = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8), np.arange(223)
    quick, exact = (
        resized(noise, (0, 0, 300, 200), (223, 223), each, each, support, e) for e in (False, True)
    )
    assert (quick != exact).any() and abs((quick - exact).mean()) < 0.03


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(2, 32, 32, 3), (3, 20, 20, 3), (1, 23, 17, 3), (2, 24, 24, 1)])
@pytest.mark.parametrize("spare", [0, 1])
def test_streamed_floats_are_the_same_wherever_they_lie(shape, channels_last, spare):
    images = fenced(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    expected = (images / 255 - (mean := np.array([0.4, 0.5, 0.6])[: shape[3]])) / 0.25
    expected = expected if channels_last else expected.transpose(0, 3, 1, 2)
    out = fenced(np.zeros(images.size + spare, np.float32))[: images.size].reshape(expected.shape)
    render.scale_into(images, Scale(torch.float32, (*mean,), (0.25,)), out, channels_last, True)
    np.testing.assert_allclose(out, expected, atol=1e-6)
