"""Lines that fit the user's transform to a loader which delivers every field.

They follow the lines that import it, and define `transform` anew. They are source, and not objects,
because the advice shows the code that was measured.
"""

import inspect
from typing import Any, NamedTuple

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields, name_of
from fmtbench.transforms.base import takes_an_image

_PILLOW = """
import fmtbench
from PIL import Image
of_image = fmtbench.fuse(transform)

def transform(sample, rng):
    image = Image.fromarray(sample[{image!r}].permute(1, 2, 0).squeeze(2).numpy())
    return sample | {{{image!r}: of_image(image)}}"""
_PAIR = """
import torch
from torchvision import tv_tensors
of_pair = transform

def transform(sample, rng):
    pair = of_pair(tv_tensors.Image(sample[{image!r}]), tv_tensors.Mask(sample[{mask!r}]))
    image, mask = (torch.as_tensor(each).as_subclass(torch.Tensor) for each in pair)
    return sample | {{{image!r}: image, {mask!r}: mask}}"""
_ALBUMENTATIONS = """
import numpy as np
import torch
pipeline = transform

def transform({parameters}):{seeding}
    done = pipeline({arguments})
    return {result}"""
_SEEDING = """
    # Its generator is its own, and workers would otherwise repeat each other's draws.
    pipeline.set_random_seed(int({}))"""


class Adapter(NamedTuple):
    lines: str = ""
    # Whether the result is a function of a Pillow image, and not a step of the Loader.
    takes_images: bool = False
    # Whether the user's own is.
    theirs_takes_images: bool = False


def adapter_for(transform: Any, fields: Fields, image: str) -> Adapter:
    if isinstance(transform, list | tuple) or _is_loaders_own(transform):
        return Adapter()
    if not callable(transform):
        raise UsageError(f"it is of the type {type(transform).__name__}, and not a transform")
    # All that an ImageFolder delivers.
    plain, mask = fields.keys() <= {image, "label"}, name_of("mask", fields)
    if is_albumentations(transform):
        return Adapter(_albumentations(transform, fields, image, plain), plain)
    signature = inspect.signature(getattr(transform, "forward", transform))
    if mask and [*signature.parameters][1:2] in (["mask"], ["target"]):
        return Adapter(_PAIR.format(image=image, mask=mask))
    try:
        signature.bind("image")
    except TypeError:
        return Adapter()
    if plain:
        return Adapter("", True, True)
    known = takes_an_image(transform) and image == "image"
    lines = "\ntransform = [transform]" if known else _PILLOW.format(image=image)
    return Adapter(lines, False, True)


def is_albumentations(step: Any) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(step).__mro__)


def _is_loaders_own(step: Any) -> bool:
    return type(step).__module__.startswith("fmtbench.") and not takes_an_image(step)


def _albumentations(pipeline: Any, fields: Fields, image: str, plain: bool) -> str:
    seeding = _SEEDING * hasattr(pipeline, "set_random_seed")
    if plain:
        return _ALBUMENTATIONS.format(
            parameters="image",
            seeding=seeding.format("torch.randint(2**31, ())"),
            arguments="image=np.array(image)",
            result="done['image']",
        )
    theirs = {image: "image", name_of("mask", fields): "mask"}
    boxes = getattr(pipeline, "processors", {}).get("bboxes")
    if boxes and name_of("boxes", fields):
        labels, kept = name_of("labels", fields), boxes.params.label_fields or []
        if boxes.params.format != "pascal_voc" or len(kept) != bool(labels):
            raise UsageError(
                "boxes come as corners, with their labels. Give it "
                "BboxParams('pascal_voc', label_fields=['labels']), or measure with --dataset"
            )
        theirs |= {name_of("boxes", fields): "bboxes", labels: next(iter(kept), "")}
    names = {ours: name for ours, name in theirs.items() if ours}
    arguments = (
        f"\n        {name}=sample[{ours!r}]{'.permute(1, 2, 0)' * (ours == image)}.numpy(),"
        for ours, name in names.items()
    )
    results = (
        f"\n        {ours!r}: torch.as_tensor(done[{name!r}]{_dtype(fields, ours)}),"
        for ours, name in names.items()
    )
    return _ALBUMENTATIONS.format(
        parameters="sample, rng",
        seeding=seeding.format("rng.integers(2**31)"),
        arguments="".join(arguments) + "\n    ",
        result="sample | {" + "".join(results) + "\n    }",
    )


def _dtype(fields: Fields, name: str) -> str:
    """Albumentations hands labels back as floats."""
    return f", dtype=torch.{fields[name].dtype}" if fields[name].listed else ""
