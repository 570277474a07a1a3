"""`fmtbench.convert`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.conversion.append import append_to, datasets_to_extend, held
from fmtbench.conversion.dataset_source import (
    ConvertedSource,
    OpenSource,
    paths_in,
    source_of,
    stored_whole,
)
from fmtbench.conversion.execute import Progress, dask_executor
from fmtbench.conversion.folder.convert import make_copy
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.conversion.uploading import staging_for
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.resources import usable_cores
from fmtbench.core.samples import states_classes
from fmtbench.core.schema import ASKED, FITS, LOSSLESS, Fields, Resize, Size, name_of
from fmtbench.core.text import names_in
from fmtbench.core.urls import Place, place_of
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.dataset.opening import read_source
from fmtbench.formats import FOLDER, FORMATS
from fmtbench.sources.classes import Classes, class_names
from fmtbench.sources.options import FieldMap, PathLike, SourceOptions
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.fields import has_more_targets
from fmtbench.sources.summary import classes_line
from fmtbench.storage.unpacked import unpacking_briefly


def convert(
    source: Any,
    out: PathLike,
    *,
    formats: str | Iterable[str] | None = None,
    size: Size | None = None,
    fit: str = "stretch",
    encoding: str | None = None,
    quality: int | None = None,
    mode: str | None = None,
    classes: Classes | None = None,
    columns: str | None = None,
    masks: PathLike | None = None,
    root: PathLike | None = None,
    charset: str | None = None,
    keep_order: bool = False,
    seed: int = 0,
    shards: int | None = None,
    on_error: str = "fail",
    resume: bool = False,
    overwrite: bool = False,
    append: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
    fields: FieldMap | None = None,
    pickle_protocol: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    drawn_on: str | None = None,
    say: Callable[[str], None] | None = None,
    as_is: str | Iterable[str] = (),
    captions: str = "each",
) -> Conversion:
    """Write `source` to `out/<format>/` for each format.

    Args:
        source: An image folder, a list file, an annotation file, or a list of those. A zip or a
            tar may stand for a folder. Or else a converted dataset, another tool's dataset, or
            any map-style dataset of arrays, numbers and text.
        out: A folder, or a bucket's URL.
        formats: Which to write. The default is hdf5, lmdb, pickle, webdataset and zarr. "folder"
            is a copy of the source's own files, under their own names.
        size: Resize pictures to a number, or to `(height, width)`. Boxes follow.
        fit: For a picture of other proportions: "stretch" it, "crop" it, "pad" it with zeros, or
            set only its "shorter" side.
        encoding: "raw" pixels, the "original" file, "jpeg" or "png". The default is "raw" with
            `size`, and otherwise "original". In a folder, each file keeps its own by default.
        quality: Of the encoding "jpeg", from 1 to 100. The default is 90.
        mode: "rgb", "gray", "gray16", or "bands" for each file's own channels and dtype. The
            default is "rgb", or for deeper images, the one that keeps their depth.
        classes: Fixes the numbers of classes: their names, a file of them, or a dataset.
        columns: The fields of a list file, as in "label:int64,text:text" or "boxes:boxes".
        masks: A folder of masks, named as their images are.
        root: Where the paths in a list or an annotation file start.
        charset: Of text files that are not Unicode, such as "gbk".
        keep_order: Whether the files hold the samples in the source's order, and not in a random
            one. A sample has the same number either way.
        seed: Decides that random order.
        shards: How many. The default goes by the size of the data.
        on_error: For a sample that cannot be read: "fail", or "skip" it and list it.
        resume: Whether to finish a conversion that was interrupted.
        overwrite: Whether to replace datasets that fmtbench wrote there before.
        append: Whether to add the samples that `out` lacks, with the settings that it has.
        workers: How many. The default is one for each core.
        progress: Called with the number of samples done and the number in all.
        fields: Our name for each column of another tool's dataset, as in "image=pixels".
        pickle_protocol: Of the format pickle, from 0 to 5. The default is 5.
        executor: Writes the shards, in place of local workers.
        scheduler: The address of a Dask scheduler, whose workers then write the shards.
        drawn_on: Whether masks and boxes were drawn on the "stored" pixels of an image that has
            an orientation, or on the "upright" picture. It is needed where sizes cannot tell.
        say: Called with each line on how the source was read, before any sample is converted.
        as_is: Patterns for the files that the format folder copies unchanged, whatever they hold.
        captions: An image with several gives a sample for "each", or one with a list of "all".
    """
    require_choice("fit", fit, FITS)
    require_choice("value of on_error", on_error, ("fail", "skip"))
    workers = usable_cores() if workers is None else workers
    require_whole("workers", workers, 0)
    resize = None if size is None else Resize.of(size, fit)
    given = {"resize": size, "encoding": encoding, "mode": mode, "classes": classes}
    given |= {"quality": quality, "pickle_protocol": pickle_protocol}
    if append and overwrite:
        raise UsageError("--append keeps a dataset, and --overwrite replaces it. Give one of them.")
    of_files = encoding or ("original" if quality is None else "jpeg")
    encoding = encoding or ("jpeg" if quality is not None else "raw" if resize else "original")
    settings = Settings(
        FORMATS if formats is None else names_in(formats),
        resize,
        encoding,
        mode,
        keep_order,
        seed,
        shards,
        pickle_protocol,
        quality,
    )
    if executor is not None and scheduler is not None:
        raise UsageError("Give an executor or a scheduler, and not both.")
    staging = staging_for(place_of(out), stragglers=executor is not None or scheduler is not None)
    options = SourceOptions(
        classes, columns, masks, root, charset, fields, drawn_on, captions, lenient=append
    )
    room, progress = staging.folder.parent, progress or (lambda done, total: None)

    cluster = nullcontext(executor) if scheduler is None else dask_executor(scheduler)
    with cluster as executor, unpacking_briefly():
        run = Transaction(
            staging, on_error == "skip", resume, overwrite, executor or max(1, workers)
        )
        copy, patterns = Conversion(), (as_is,) if isinstance(as_is, str) else (*as_is,)
        _check_folder(settings.formats, patterns, append, mode)
        if FOLDER in settings.formats:
            own = replace(settings, formats=(FOLDER,), encoding=of_files, pickle_protocol=None)
            copy = make_copy(source, run, own, options, patterns, progress)
            if say is not None:
                for line in copy.notes:
                    say(line)
            if not (others := tuple(name for name in settings.formats if name != FOLDER)):
                return copy
            settings = replace(settings, formats=others)
        splits, notes = _splits(source, options, mode, room, warns=say is None)
        for each in splits.values() if on_error == "fail" else ():
            each.require_sound()
        for note in _without_files(splits) if encoding == "original" and not append else ():
            # Stored pixels never were files, and stay as large as they are.
            if given["encoding"] or type(splits.get("")) is OpenSource:
                notes = [*notes, note]
            if given["encoding"]:
                warnings.warn(note, stacklevel=2)
        if say is not None:
            # An append numbers the classes as the dataset has them.
            classes = [] if append else next(iter(splits.values())).classes
            for line in (*notes, *classes_line(classes)):
                say(line)
        named = () if formats is None else settings.formats
        if append and (found := datasets_to_extend(staging, [*splits], named)):
            earlier = [each for manifests in found.values() for each in manifests.values()]
            if captions != "all" and name_of("texts", earlier[0].fields) and paths_in(source):
                options = replace(options, captions="all")
                splits, notes = _splits(source, options, mode, room)
            if has_more_targets(next(iter(splits.values())), earlier[0].fields):
                splits, notes = _splits(source, replace(options, plain_columns=True), mode, room)
            if not any(manifest.classes for manifest in earlier):
                _forget_unstated_classes(source, splits)
            for each in splits.values():
                _fit_to(each, earlier[0].fields, mode)
            if not any(manifest.settings.get("mode") for manifest in earlier):
                _require_mode(mode, earlier[0].fields, staging.out)
                given["mode"] = None
            with held(staging, found) as current:
                result = append_to(current, run, splits, settings, given, progress)
        else:
            result = run.convert(splits, settings, progress)
    return replace(
        result,
        datasets=copy.datasets | result.datasets,
        sizes=copy.sizes | result.sizes,
        seconds=copy.seconds + result.seconds,
        notes=[*copy.notes, *notes],
        copied=copy.copied,
    )


def _check_folder(
    formats: tuple[str, ...], as_is: tuple[str, ...], append: bool, mode: str | None
) -> None:
    if as_is and FOLDER not in formats:
        raise UsageError("--as-is needs folder among the formats.")
    if append and FOLDER in formats:
        raise UsageError("The format folder cannot be appended to. Pass --overwrite instead.")
    if mode and FOLDER in formats:
        raise UsageError("In the format folder, each image keeps its colours. Leave out --mode.")


def _splits(
    source: Any, options: SourceOptions, mode: str | None, out: Path, warns: bool = False
) -> tuple[Mapping[str, Source], list[str]]:
    if isinstance(source, Source):
        return {"": source}, []
    if paths := paths_in(source):
        reading = read_source(paths, options, mode, exclude=[out], search=False)
        if not reading.converted:
            if warns:
                reading.warn(stacklevel=4)
            return {name: source_of(reading, name, out) for name in reading.splits}, reading.notes
        source = ConvertedDataset(reading.converted[0])
    stored, finds = stored_whole(source), options.finds_targets
    objects = ConvertedSource(source, out) if stored else OpenSource(source, finds)
    if options.classes:
        _forget_unstated_classes(source, {"": objects})
    named_twice = options.classes and objects.classes
    objects.drawn_on = objects.drawn_on or options.drawn_on
    if replace(options, classes=None, drawn_on=None) != SourceOptions() or named_twice:
        raise UsageError(
            "classes, columns, masks, root, charset, fields and captions describe files, not an "
            "open dataset."
        )
    if options.classes is not None:
        objects.number_by(class_names(options.classes, None))
    return {"": objects}, objects.notes


def _fit_to(source: Source, fields: Fields, mode: str | None) -> None:
    """New samples get the modes of the earlier ones, at a loss only if that is asked for."""
    source.plain, rule = frozenset(fields), ASKED if mode else LOSSLESS
    modes = {name: (field.mode, rule) for name, field in fields.items() if field.mode}
    accepted = {
        n: own for n, own in source.modes.items() if n in modes and own == (modes[n][0], ASKED)
    }
    source.modes = modes | accepted


def _require_mode(mode: str | None, fields: Fields, out: Place) -> None:
    if mode is not None and mode not in (field.mode for field in fields.values()):
        raise UsageError(
            f"{out} was converted with another --mode. Leave that out, and new samples are stored "
            "as the earlier ones were."
        )


def _forget_unstated_classes(source: Any, splits: Mapping[str, Source]) -> None:
    if type(objects := splits.get("")) is OpenSource and not states_classes(source):
        objects.classes = []


def _without_files(splits: Mapping[str, Source]) -> list[str]:
    """A note, if there are images that the encoding `original` cannot keep as files."""
    notes = (
        f"The {name} of {source.name} comes as pixels and not as a file, so the encoding original "
        "stores raw pixels. For a smaller dataset, choose the encoding jpeg or png, or convert the "
        "files themselves."
        for source in splits.values()
        for name, kind in source.kinds.items()
        if kind == "image" and not source.in_files(name) and name not in source.bands
    )
    return [*notes][:1]
