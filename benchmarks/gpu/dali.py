"""The same recipes, rewritten for DALI. It has no erasing with noise, so timm's goes without."""

import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment
from recipes import MEAN, STD

_CUBIC = types.INTERP_CUBIC


def _floats(images, mirror=0):
    mean, std = ([255 * value for value in each] for each in (MEAN, STD))
    return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=mirror, output_layout="CHW")


def _crop(files, decoder, **resize):
    crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1], **decoder)
    return fn.resize(crops, size=[224, 224], **resize)


def _flat(files, decoder):
    return [_floats(_crop(files, decoder), fn.random.coin_flip())]


def _timms(files, decoder):
    images = fn.flip(_crop(files, decoder, interp_type=_CUBIC), horizontal=fn.random.coin_flip())
    # timm applies each of its two steps half the time.
    return [_floats(rand_augment.rand_augment(images, n=1, m=27, shape=[224, 224]))]


def _chance(probability):
    return fn.random.coin_flip(probability=probability, dtype=types.BOOL)


def _view(images, side, area):
    images = fn.random_resized_crop(images, size=side, random_area=area, interp_type=_CUBIC)
    if _chance(0.8):
        ranges = {"brightness": (0.6, 1.4), "contrast": (0.6, 1.4), "saturation": (0.8, 1.2)}
        drawn = {n: fn.random.uniform(range=r) for n, r in (ranges | {"hue": (-36, 36)}).items()}
        images = fn.color_twist(images, **drawn)
    if _chance(0.2):
        images = fn.saturation(images, saturation=0)
    if _chance(0.5):
        images = fn.gaussian_blur(images, window_size=9, sigma=fn.random.uniform(range=(0.1, 2)))
    if _chance(0.2):
        images = fn.lookup_table(
            images, keys=[*range(256)], values=[*range(128), *range(127, -1, -1)], dtype=types.UINT8
        )
    return _floats(images, fn.random.coin_flip())


def _multi_crop(files, decoder):
    images = fn.decoders.image(files, **decoder)
    return [_view(images, *each) for each in [(224, (0.4, 1))] * 2 + [(96, (0.05, 0.4))] * 8]


_RECIPES = {"crop, flip, normalise": _flat, "timm's": _timms, "multi-crop": _multi_crop}


@pipeline_def(enable_conditionals=True)
def _pipeline(recipe, folder, decoder):
    files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
    return (*_RECIPES[recipe](files, decoder), labels)


def batches(recipe, folder, size, threads, device):
    """Without end, and with no copy on the way to torch."""
    on_gpu = device.type == "cuda"
    # The hints are those of DALI's own ImageNet example, which spare it allocating as it goes.
    hints = {"preallocate_width_hint": 5980, "preallocate_height_hint": 6430}
    decoder = {"device": "mixed", **hints} if on_gpu else {}
    options = {"batch_size": size, "num_threads": threads, "device_id": device.index}
    pipeline = _pipeline(recipe, folder, decoder, exec_dynamic=True, **options)
    while True:
        stream = torch.cuda.current_stream(device) if on_gpu else None
        *views, labels = (torch.from_dlpack(each.as_tensor()) for each in pipeline.run(stream))
        yield views if views[1:] else views[0], labels.view(-1).long()
