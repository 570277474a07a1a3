import fmtbench
from fmtbench.transforms import RandomHorizontalFlip, RandomResizedCrop

PACKAGE = "fmtbench"
ORDERS = {"global": "global", "block": "partial"}
# The defaults, with no search.
SETTINGS = [{}]


def convert(files, out, raw, format):
    listing = out.with_suffix(".txt")
    listing.write_text("".join(f"{file}\t{place}\n" for place, file in enumerate(files)))
    encoding = "raw" if raw else "original"
    fmtbench.convert(listing, out, formats=format, encoding=encoding, keep_order=True)


def loader(path, workload, order):
    augment = [RandomResizedCrop(224), RandomHorizontalFlip()]
    work = {"W3": {"size": 224}, "W4": {"transform": augment}}.get(workload, {})
    batches = fmtbench.Loader(
        fmtbench.open(next(path.iterdir())), shuffle=order, device="cpu", **work
    )
    return lambda: ((batch["image"], batch["label"]) for batch in batches)
