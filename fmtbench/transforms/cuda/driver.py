"""Compiling the kernel with NVRTC, and the few calls to CUDA's driver that torch does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, resources
from typing import Any

from fmtbench.transforms.cuda import layout

_RELAXED = 2


def source() -> str:
    names = {kind.name: kind.value for kind in layout.Kind}
    names |= {str(dtype).removeprefix("torch.").upper(): n for dtype, n in layout.TYPES.items()}
    names |= {"SPACE_BITS": layout.SPACE_BITS, "THREADS": layout.THREADS}
    constants = "".join(f"#define {name} {value}\n" for name, value in names.items())
    return constants + (resources.files(__package__) / "kernels.cu").read_text()


@cache
def compiled(capability: tuple[int, int]) -> bytes:
    """It needs no GPU."""
    nvrtc = import_module("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source().encode(), b"kernels.cu", 0, [], [])
    try:
        options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            nvrtc.nvrtcGetProgramLog(
                program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            )
            raise RuntimeError(log.decode(errors="replace").strip("\0\n"))
        nvrtc.nvrtcGetCUBIN(program, cubin := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return cubin


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # Such as under ROCm, which torch also calls CUDA.
        return None


def _call(name: str, *arguments: Any) -> None:
    if (library := _library()) is None:
        raise RuntimeError("NVIDIA's driver is not installed")
    if status := getattr(library, name)(*arguments):
        library.cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"{name} gave {(text.value or b'%d' % status).decode()}")


@contextmanager
def beside_captures() -> Iterator[None]:
    """Without this, a wait or an allocation here would break another thread's `cuda.graph`."""
    if _library() is None:
        yield
        return
    _call("cuThreadExchangeStreamCaptureMode", mode := ctypes.byref(ctypes.c_int(_RELAXED)))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", mode)


class Kernel:
    """Loaded on one GPU, in the context that torch uses."""

    def __init__(self, index: int, capability: tuple[int, int]) -> None:
        cubin, device = compiled(capability), ctypes.c_int()
        self._context, module, self._function = (ctypes.c_void_p() for _ in range(3))
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        _call("cuCtxSetCurrent", self._context)
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        _call("cuModuleGetFunction", ctypes.byref(self._function), module, b"run")

    def launch(self, stream: int, tasks: int, *addresses: int) -> None:
        values = [*map(ctypes.c_void_p, addresses)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (tasks, layout.BLOCKS, 1, layout.THREADS, 1, 1)
        _call("cuCtxSetCurrent", self._context)
        _call("cuLaunchKernel", self._function, *sizes, 0, ctypes.c_void_p(stream), arguments, None)
