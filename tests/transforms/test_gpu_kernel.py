"""The GPU's kernel compiles for GPUs, and built for the CPU, it gives the CPU's pixels."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from helpers import photograph, psnr
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in import LazyCuda

from fmtbench.images.encoded import Encoded, File
from fmtbench.loading.deferred import deferred
from fmtbench.loading.device import CudaCopier
from fmtbench.loading.stage import Stage
from fmtbench.transforms import actions, cpu, pending
from fmtbench.transforms.batching import Batching, Deferral
from fmtbench.transforms.cuda import driver, layout, tasks
from fmtbench.transforms.lazy import _by_pillow
from fmtbench.transforms.picture import TENSOR, Picture


def test_it_compiles_for_each_generation_of_gpu():
    with ThreadPoolExecutor(2) as threads:
        cubins = [*threads.map(driver.compiled, [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0)])]
    assert all(cubin.startswith(b"\x7fELF") and b"run\0" in cubin for cubin in cubins)
    assert len({*cubins}) == 5


def test_a_compiler_error_is_shown(monkeypatch):
    monkeypatch.setattr(driver, "source", lambda: "nonsense here")
    with pytest.raises(RuntimeError, match="nonsense"):
        driver.compiled.__wrapped__((8, 0))


def on_the_stand_in(pictures, channels_last, slack=0):
    """With each thing in the arena and each output as a bound of its own."""
    cuda, parts = LazyCuda(), []

    def noting(allot, size):
        def noted(writer, what):
            parts.append((at := allot(writer, what), at + size(what) - slack))
            return at

        return noted

    with pytest.MonkeyPatch.context() as patch, Batching(Deferral(True, True)) as made:
        patch.setattr(tasks._Writer, "_put", noting(tasks._Writer._put, lambda a: a.nbytes))
        patch.setattr(tasks._Writer, "_scratch", noting(tasks._Writer._scratch, int))
        staged = deferred([pending.tensor(each, channels_last, True) for each in pictures], made)
    stage = Stage(CudaCopier(torch.device("cpu"), cuda), None)
    base = stage._arenas[-1].memory.data_ptr()
    cuda.bounds = lambda: (
        [(base + start, base + end) for start, end in parts]
        + [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in cuda.allocated[2:]]
    )
    images = stage.run(staged)
    stage.close()
    need = sum(end - start + 255 & -256 for start, end in parts)
    return images, need


def crop(picture, rng):
    height, width = (int(rng.integers(1 + side // 2, side + 1)) for side in picture.size)
    top, left = (
        int(rng.integers(a - b + 1)) for a, b in zip(picture.size, (height, width), strict=True)
    )
    return actions.Crop(top, left, height, width)


def fill(picture, rng):
    colour = tuple(rng.integers(0, 256, picture.channels).tolist())
    return actions.Fill([None, (0,), (200,), colour][rng.integers(4)])


def resize(name, picture, rng):
    picture.resize(actions.Resize(tuple(rng.integers(1, 60, 2).tolist()), name))


def pad(mode, picture, rng):
    margins = tuple(map(tuple, rng.integers(0, 6, (2, 2)).tolist()))
    picture.pad(actions.Pad(margins, mode, fill(picture, rng)))


def warp(name, picture, rng):
    matrix = np.array([1, 0, 0, 0, 1, 0]) + rng.normal(size=6) * [0.3, 0.3, 5, 0.3, 0.3, 5]
    matrix[[1, 3]] *= rng.integers(2)
    picture.warp(actions.Warp(tuple(matrix), name, fill(picture, rng), bool(rng.integers(2))))


def tone(name, low, high, picture, rng):
    amount = rng.choice([1, 3]) if name == "gray" else rng.uniform(low, high)
    picture.add(actions.Tone(name, amount, bool(rng.integers(2))))
    picture.channels = int(amount) if name == "gray" else picture.channels


def erasing(picture, rng):
    box = crop(picture, rng)
    box = box._replace(height=box.height // 2, width=box.width // 2)
    shape = [(1, 1, 1), (picture.channels, 1, 1), (picture.channels, *box[2:])][rng.integers(3)]
    return actions.Erase(box, rng.uniform(0, 2 if picture.scale else 255, shape).astype("f4"))


SMOOTH = {
    "crop": lambda picture, rng: picture.crop(crop(picture, rng)),
    "flip": lambda picture, rng: picture.flip(int(rng.integers(2))),
    "erase": lambda picture, rng: picture.add(erasing(picture, rng)),
    "blur": lambda picture, rng: picture.add(
        actions.Blur(tuple(rng.integers(0, 12, 2).tolist()), rng.uniform(0.1, 3))
    ),
    **{
        n: partial(resize, n)
        for n in ("bilinear", "bicubic", "lanczos", "nearest", "nearest-pillow")
    },
    **{f"pad {n}": partial(pad, n) for n in ("constant", "edge", "reflect", "symmetric")},
    **{f"warp {n}": partial(warp, n) for n in ("nearest", "bilinear", "bicubic")},
    **{n: partial(tone, n, 0, 1.9) for n in ("brightness", "contrast", "saturation", "sharpness")},
    "hue": partial(tone, "hue", -0.5, 0.5),
    "gray": partial(tone, "gray", 0, 0),
    "invert": partial(tone, "invert", 0, 0),
}
# Each turns a rounding of one level before it into a jump, so a program has them at its start.
STEEP = {
    name: partial(tone, name, 1, high)
    for name, high in {
        "solarize": 256,
        "solarize_add": 110,
        "posterize": 8,
        "autocontrast": 1,
        "equalize": 1,
    }.items()
}
STEPS = SMOOTH | STEEP


def source(kind, rng, size):
    image = photograph(int(rng.integers(99)), *size).convert("L" if kind == "gray" else "RGB")
    if kind != "jpeg":
        return image if kind == "pillow" else np.atleast_3d(np.array(image))
    image.save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()
    return Encoded((*size, 3), lambda _: _by_pillow(data), lambda: File(data, _by_pillow))


def views(kind, size, programs, dtype, seed):
    rng = np.random.default_rng(seed)
    whole = Picture(source(kind, rng, size), TENSOR)
    for names in programs:
        picture = whole.view()
        for name in names:
            STEPS[name](picture, rng)
        if dtype != torch.uint8:
            normalised = [(), ((0.5,), (0.3,)), rng.uniform(0.2, 0.6, (2, picture.channels))]
            picture.set_scale(actions.Scale(dtype, *map(tuple, normalised[rng.integers(3)])))
            picture.erased += [erasing(picture, rng) for _ in range(rng.integers(3))]
        yield picture


def assert_agree(pictures, channels_last, decibels=40):
    images, need = on_the_stand_in(pictures, channels_last)
    for picture, image in zip(pictures, images, strict=True):
        wanted = cpu.render.tensor(picture, channels_last, False)
        assert (image.shape, image.dtype) == (wanted.shape, wanted.dtype)
        assert (image.permute(1, 2, 0) if channels_last else image).is_contiguous()
        peak = 1 / max(picture.scale.std or (1,)) if picture.scale else 255
        assert psnr(image.float(), wanted.float(), peak) >= decibels
    with Batching(Deferral(True, True)):
        foreseen = sum(pending.tensor(each, channels_last, True).rests[0].need for each in pictures)
    assert need <= foreseen


PROGRAMS = st.builds(
    list.__add__,
    st.lists(st.sampled_from([*STEEP]), max_size=2),
    st.lists(st.sampled_from([*SMOOTH]), max_size=5),
)


@settings(max_examples=200)
@given(
    st.sampled_from(["jpeg", "array", "gray", "pillow"]),
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.lists(PROGRAMS, min_size=1, max_size=3),
    st.sampled_from([*layout.TYPES]),
    st.booleans(),
    st.integers(0, 999),
)
def test_any_program_agrees_with_the_cpu_within_bounds(kind, size, programs, dtype, last, seed):
    assert_agree([*views(kind, size, programs, dtype, seed)], last)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_by_itself_is_within_a_rounding(name):
    for kind in ("array", "gray"):
        assert_agree([*views(kind, (47, 62), [[name]] * 6, torch.uint8, 0)], True, decibels=55)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_are_rounded_as_torch_does(dtype):
    values = np.random.default_rng(0).integers(0, 2**32, (3, 40, 40), np.uint32).view("f4")
    values[0] = np.ldexp(np.arange(1600).reshape(40, 40) + 1500, np.arange(-34, 6))
    picture = Picture(np.zeros((40, 40, 3), np.uint8), TENSOR)
    picture.scale, picture.erased = (
        actions.Scale(dtype),
        [actions.Erase(actions.Crop(0, 0, 40, 40), values)],
    )
    [image], _ = on_the_stand_in([picture], False)
    torch.testing.assert_close(
        image, torch.from_numpy(values).to(dtype), rtol=0, atol=0, equal_nan=True
    )


def test_the_check_of_bounds_sees_one_byte():
    with pytest.raises(AssertionError, match="out of bounds"):
        on_the_stand_in([*views("array", (9, 9), [["flip"]], torch.uint8, 0)], True, slack=1)
