"""`process_on`: what a loader leaves to its device, and how such batches are finished there."""

import warnings
from typing import Any

import torch

from fmtbench.core.errors import Error, cause, require_choice
from fmtbench.loading.collate import map_tensors
from fmtbench.loading.deferred import Output, Staged, Unscaled
from fmtbench.loading.device import Copier, CudaCopier
from fmtbench.loading.stage import Stage
from fmtbench.transforms.batching import Deferral
from fmtbench.transforms.cuda import decoder

PLACES = ("auto", "cpu", "device")
# The mean difference from the CPU's, in levels of 255, of nine images in ten, and of any image.
# A GPU's decoder rounds in its own way, and steps such as equalize magnify that.
USUAL_DIFFERENCE, MOST_DIFFERENCE = 3, 24


class FallbackWarning(UserWarning):
    """The CPU does work that the GPU was asked to do."""


class Placement:
    """It lasts as long as its loader, so the stage is checked once."""

    def __init__(self, process_on: str, device: torch.device) -> None:
        require_choice("process_on", process_on, PLACES)
        # What the next batch is asked to leave.
        self.deferral = None if process_on == "cpu" or device.type == "cpu" else Deferral()
        # Until the stage has proved itself on real GPUs, "auto" leaves it out.
        if process_on == "device" and device.type == "cuda":
            self.deferral = Deferral(True, decoder.is_installed(), checked=True)
        # The device's copy of a preloaded dataset's images.
        self.resident: torch.Tensor | None = None
        self.warned = False

    @property
    def has_stage(self) -> bool:
        return self.deferral is not None and self.deferral.pixels


class Finisher(Copier):
    """Around the copier of a loader whose batches may come unfinished."""

    def __init__(self, copier: Copier, placement: Placement) -> None:
        super().__init__(copier.device)
        self._copier, self._placement = copier, placement
        self._stage: Stage | None = None

    def send(self, batch: Any) -> Any:
        if type(batch) is not Staged:
            self._say_if_idle(batch)
            return self._copier.send(batch), None
        made = self._made(batch)
        if made is not None:
            return self._copier.send(batch.batch), made
        assert batch.expected is not None
        return self._copier.send(_filled(batch.batch, batch.expected)), None

    def _say_if_idle(self, batch: Any) -> None:
        placement, tensors = self._placement, list[torch.Tensor]()
        if placement.deferral and placement.deferral.checked and not placement.warned:
            map_tensors(tensors.append, batch)
            placement.warned = bool(tensors)
            if tensors:
                warnings.warn(
                    "process_on='device' found nothing to leave to the GPU in a batch. The fused "
                    "steps must be the last to touch its images, and those must be of 8 bits. "
                    "print(fmtbench.fuse(transform)) shows every step.",
                    FallbackWarning,
                    stacklevel=1,
                )

    def _made(self, staged: Staged) -> list[torch.Tensor] | None:
        """None once the stage has failed its check."""
        placement, copier = self._placement, self._copier
        assert placement.deferral is not None and isinstance(copier, CudaCopier)
        if not placement.has_stage:
            return None
        try:
            with copier.cuda.working():
                self._stage = self._stage or Stage(copier, placement.resident)
                made = self._stage.run(staged)
                if placement.deferral.checked:
                    _require_alike(staged, [*map(copier.cuda.download, made)])
        except Exception as error:
            if isinstance(error, Error) or not placement.deferral.checked:
                raise
            placement.deferral = Deferral()
            warnings.warn(
                f"The GPU cannot make this loader's images, so the CPU does: {cause(error)}. The "
                "stage needs an NVIDIA GPU, and fmtbench's extra named gpu.",
                FallbackWarning,
                stacklevel=1,
            )
            return None
        placement.deferral = placement.deferral._replace(checked=False)
        return made

    def receive(self, sent: Any) -> Any:
        copier, (batch, made) = self._copier, sent
        batch = copier.receive(batch)
        if made is None:
            return map_tensors(Unscaled.finished, batch, Unscaled)
        assert isinstance(copier, CudaCopier)
        return _filled(batch, [*map(copier.cuda.claim, made)])

    def close(self) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            stage.close()
        self._copier.close()


def _filled(batch: Any, tensors: list[torch.Tensor]) -> Any:
    return map_tensors(lambda output: output.dressed(tensors[output.number]), batch, Output)


def differences(found: torch.Tensor, wanted: torch.Tensor, level: float) -> torch.Tensor:
    """The mean for each image, in levels. `level` is the step between two of those."""
    return (found.float() - wanted.float()).abs().mean((-3, -2, -1)).reshape(-1) / level


def are_tolerable(differences: torch.Tensor) -> bool:
    usual = differences.quantile(0.9, interpolation="lower")
    return bool(usual <= USUAL_DIFFERENCE and differences.max() <= MOST_DIFFERENCE)


def _require_alike(staged: Staged, made: list[torch.Tensor]) -> None:
    assert staged.expected is not None
    levels = (1 / (255 * min(o.scale.std or (1,))) if o.scale else 1 for o in staged.outputs)
    each = torch.cat([*map(differences, made, staged.expected, levels)])
    if not are_tolerable(each):
        raise RuntimeError(
            f"its first batch differs from the CPU's by up to {each.max():.0f} levels"
        )
