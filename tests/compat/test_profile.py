"""Splitting a sample's time between reading, decoding, augmenting and the rest."""

import os
import threading
import time

import pytest
from helpers import photograph, save
from PIL import Image
from torchvision import transforms as T

import fmtbench
from fmtbench.compat.profile import profile


class Calls:
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function()


def largest(function):
    split = profile(Calls(function), range(4))
    return split._fields[split.index(max(split))]


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "0.jpg"
    save(path, photograph(0, 900, 900), quality=100)
    return path


@pytest.mark.parametrize("read", [Image.open, fmtbench.imread])
@pytest.mark.parametrize("wrap", [lambda steps: steps, fmtbench.fuse])
def test_decoding_is_told_from_the_step_that_sets_it_off(photo, read, wrap):
    crop = wrap(T.Compose([T.CenterCrop(8), T.ToTensor()]))
    assert largest(lambda: crop(read(photo))) == "decoding"
    heavy = wrap(T.Compose([T.Resize(1800), T.GaussianBlur(9), T.ToTensor()]))
    assert largest(lambda: heavy(read(photo))) == "augmenting"


def test_a_wait_for_a_file_is_reading_and_other_code_is_the_rest(tmp_path, photo):
    os.mkfifo(pipe := tmp_path / "slow.jpg")

    def slowly():
        threading.Timer(0.05, pipe.write_bytes, [photo.read_bytes()]).start()
        with pipe.open("rb") as file:
            return Image.open(file).convert("RGB")

    assert largest(slowly) == "reading"
    assert largest(lambda: (time.sleep(0.05), Image.open(photo).convert("RGB"))) == "rest"
