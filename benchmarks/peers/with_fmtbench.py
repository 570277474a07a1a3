import fmtbench
from fmtbench.transforms import Normalize, RandomHorizontalFlip, RandomResizedCrop

PACKAGE = "fmtbench"
ORDERS = {"global": "global", "block": "partial"}
# The defaults, with no search.
SETTINGS = [{}]


def convert(files, out, raw, format):
    listing = out.with_suffix(".txt")
    listing.write_text("".join(f"{file}\t{place}\n" for place, file in enumerate(files)))
    encoding = "raw" if raw else "original"
    fmtbench.convert(listing, out, formats=format, encoding=encoding, keep_order=True)


def loader(path, work, order):
    augment = [RandomResizedCrop(224), RandomHorizontalFlip()]
    options = {"resize": {"size": 224}, "crop": {"transform": augment}}.get(work["geometry"], {})
    if work["floats"]:
        options["batch_transform"] = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    batches = fmtbench.Loader(
        fmtbench.open(next(path.iterdir())), shuffle=order, device="cpu", **options
    )
    return lambda: ((batch["image"], batch["label"]) for batch in batches)
