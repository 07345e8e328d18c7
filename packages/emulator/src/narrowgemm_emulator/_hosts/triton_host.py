"""Makes the emulator Triton's driver. Gluon launches take the same path."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager, triton_key
from triton.runtime.jit import JITFunction

from .._assembly import read_kernel
from .._errors import Unsupported
from .._session import Session, current_session, session_for
from .._targets import Target
from .isolation import compile_apart
from .patching import replaced
from .triton_arguments import Arguments

_COMPUTE_UNITS = 256

_compile = triton.compiler.compile
_do_compile = JITFunction._do_compile
_autotune = Autotuner.run


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        metadata, values = self._metadata, rest[6:]  # after the stream, the function, two records and two hooks
        session = session_for(metadata.target.arch, metadata.name)
        if metadata.num_ctas != 1:
            raise Unsupported(f"{metadata.name} has num_ctas={metadata.num_ctas}; clusters are not modelled")
        path = get_cache_manager(metadata.hash).get_file(f"{self._source.name[:150]}.amdgcn")
        if path is None:
            raise FileNotFoundError(
                f"Triton's cache has no assembly for {metadata.name}; unset TRITON_STORE_BINARY_ONLY"
            )
        space = session.address_space()
        arguments = Arguments(metadata, space, session.addresses)
        packed = [
            part
            for (name, kind), value in zip(self._source.signature.items(), values, strict=True)
            for part in arguments.pack(str(name), kind, value)
        ]
        packed += arguments.scratch(x * y * z)
        block = metadata.num_warps * session.target.lanes, 1, 1
        kernel = read_kernel(_relocated(Path(path).read_text(), self._source), metadata.name)
        session.launch(kernel, packed, space, (int(x), int(y), int(z)), block, metadata.shared)


def _relocated(assembly: str, source: Any) -> str:
    """Triton's cache ignores where a kernel's file is, so a hit may name the place that it was first compiled in."""
    cached = re.search(r'\.file\s+1 ("[^"]*") "[^"]*"', assembly)
    if cached is None or not hasattr(source, "fn"):
        return assembly
    path = Path(source.fn.fn.__code__.co_filename)
    folder = f'"{path.parent}"'
    return assembly.replace(cached[0], f'.file\t1 {folder} "{path.name}"').replace(f" {cached[1]} ", f" {folder} ")


def _run_once(launch: Callable[[], None], quantiles: Any = None, **_: Any) -> list[float]:
    """Stands in for a benchmark: every config is checked, all tie, and so the first that fits wins."""
    launch()
    return [1.0, 1.0, 1.0]


class _Driver:
    launcher_cls = _Launcher

    def __init__(self, target: Target) -> None:
        self._target, self.utils = target, self

    def get_current_target(self) -> Any:
        return GPUTarget("hip", self._target.name, self._target.lanes)

    def get_current_device(self) -> str:
        """Triton keys each kernel's handles by this, which keeps ours apart from a GPU's."""
        return f"emulated-{self._target.name}"

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: object) -> dict[str, Any]:
        target = self._target
        return {
            "arch": target.name,
            "warpSize": target.lanes,
            "max_shared_mem": target.lds_bytes,
            "multiprocessor_count": _COMPUTE_UNITS,
        }

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _run_once

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        """No module, or Triton would later ask the real driver to unload it."""
        return None, None, 0, 0, 1024


def _guarded_compile(source: Any, *args: Any, **kwargs: Any) -> Any:
    """A child fills Triton's cache, from which this process then loads."""
    session = current_session()
    if session is None:
        return _compile(source, *args, **kwargs)
    triton_key()  # hashes the whole compiler, which each child would otherwise repeat
    compile_apart(
        getattr(source, "name", str(source)),
        lambda: get_cache_manager(_compile(source, *args, **kwargs).hash).cache_dir,
        session.limits.compile_seconds,
        shutil.rmtree,
    )
    kernel = _compile(source, *args, **kwargs)
    if isinstance(triton.runtime.driver.active, _Driver):
        _keep_from_gpus(kernel)
    return kernel


def _keep_from_gpus(kernel: Any) -> None:
    load = kernel._init_handles

    def load_if_emulating() -> None:
        session_for(kernel.metadata.target.arch, kernel.name)
        load()

    kernel._init_handles = load_if_emulating


def _guarded_do_compile(function: Any, *args: Any, **kwargs: Any) -> Any:
    function.compile = _guarded_compile
    try:
        return _do_compile(function, *args, **kwargs)
    finally:
        function.compile = _compile


@contextmanager
def intercept(session: Session) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton would compile nothing for emulate to check; unset it")
    choices: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
    with ExitStack() as undo:

        def autotune(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            """Triton's record of choices ignores the target, and its copy on disk would be read on a real GPU."""
            if tuner not in choices:
                choices[tuner] = {}
                private = {"cache": choices[tuner], "cache_results": False, "do_bench": _run_once}
                undo.enter_context(replaced(tuner, **private, best_config=None, configs_timings=None, bench_time=None))
            return _autotune(tuner, *args, **kwargs)

        undo.enter_context(replaced(triton.runtime.driver, _active=_Driver(session.target)))
        undo.enter_context(replaced(triton, compile=_guarded_compile))
        undo.enter_context(replaced(JITFunction, _do_compile=_guarded_do_compile))
        undo.enter_context(replaced(Autotuner, run=autotune))
        yield
