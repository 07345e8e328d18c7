"""Has FlyDSL stop at assembly, and runs its compiled host code against stand-ins for the HIP runtime."""

import ctypes
import hashlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import flydsl
from flydsl._mlir import ir
from flydsl._mlir.execution_engine import ExecutionEngine
from flydsl.compiler import jit_argument, jit_function
from flydsl.utils import env

from .._assembly import Kernel, read_kernel
from .._errors import Unsupported
from .._machine.address_space import AddressSpace
from .._machine.views import view_of
from .._records import Triple
from .._session import Session, session_for
from .isolation import compile_apart
from .patching import environment, replaced

_VERSIONS = ("0.4.1", "0.5.0")


class _Queued(NamedTuple):
    kernel: Kernel
    arguments: list[bytes]
    grid: Triple
    block: Triple
    lds_bytes: int


class _HostCode:
    """A launcher's own compiled code, which works out grids and arguments. Its launches are queued, not run."""

    def __init__(self, artifact: Any) -> None:
        self._modules: list[str] = []
        self._kernels: list[tuple[str, str]] = []
        self._queue: list[_Queued | Exception] = []
        sizes = [c_int64] * 3
        tail: list[Any] = [c_int32, c_void_p, POINTER(c_void_p), c_void_p, c_int64]
        self._callbacks = {
            "mgpuModuleLoadJIT": CFUNCTYPE(c_void_p, c_char_p, c_int32)(self._load),
            "mgpuModuleGetFunction": CFUNCTYPE(c_void_p, c_void_p, c_char_p)(self._function),
            "mgpuModuleUnload": CFUNCTYPE(None, c_void_p)(lambda _: None),
            "mgpuLaunchKernel": CFUNCTYPE(None, c_void_p, *sizes * 2, *tail)(self._launch),
            "mgpuLaunchClusterKernel": CFUNCTYPE(None, c_void_p, *sizes * 3, *tail)(self._launch_cluster),
        }
        with jit_function._create_mlir_context():
            self._engine = ExecutionEngine(ir.Module.parse(artifact.ir))
            for name, callback in self._callbacks.items():
                self._engine.raw_register_runtime(name, ctypes.cast(callback, c_void_p))
            self._engine.initialize()
        self.entry = CFUNCTYPE(None, c_void_p)(self._engine.raw_lookup(artifact._entry))

    def take_launches(self) -> list[_Queued]:
        queue, self._queue = self._queue, []
        launches = []
        for item in queue:
            if isinstance(item, Exception):
                raise item
            launches.append(item)
        return launches

    def _load(self, assembly: bytes, optimisation: int) -> int:
        self._modules.append(assembly.decode())
        return len(self._modules)

    def _function(self, module: int, name: bytes) -> int:
        key = self._modules[module - 1], name.decode()
        if key not in self._kernels:
            self._kernels.append(key)
        return self._kernels.index(key) + 1

    def _launch(self, function: int, *rest: Any) -> None:
        try:
            kernel, values = read_kernel(*self._kernels[function - 1]), rest[8]
            arguments = [ctypes.string_at(values[index], slot.size) for index, slot in enumerate(kernel.parameters)]
            self._queue.append(_Queued(kernel, arguments, rest[0:3], rest[3:6], rest[6]))
        except Exception as error:  # ctypes would swallow it
            self._queue.append(error)

    def _launch_cluster(self, function: int, *rest: Any) -> None:
        if rest[:3] == (1, 1, 1):
            self._launch(function, *rest[3:])
        else:
            self._queue.append(Unsupported(f"the launch has clusters of {rest[:3]}; clusters are not modelled"))


_host_code: WeakKeyDictionary[Any, _HostCode] = WeakKeyDictionary()


class _NamedSpec(tuple[Any, ...]):
    """FlyDSL's (argument index, C type, fill) for each slot of a launcher, with the launcher's parameters."""

    parameters: list[Any]


class _Call:
    """Swaps in emulated addresses before the host code runs, since it may turn pointers into plain integers."""

    def __init__(self, target: str, spec: Any, artifact: Any) -> None:
        if not isinstance(spec, _NamedSpec):
            raise RuntimeError(f"{artifact._entry} was compiled outside emulate; compile it again inside the block")
        if artifact not in _host_code:
            _host_code[artifact] = _HostCode(artifact)
        self._target, self._name, self._host = target, artifact._entry, _host_code[artifact]
        slots = []
        for index, kind, fill in spec:
            parameter = spec.parameters[index]
            if kind is c_void_p and fill and not getattr(parameter.annotation, "_is_stream_param", False):
                fill = partial(self._fill_pointer, parameter.name, fill)
            slots.append((index, kind, fill))
        self._state = jit_function.CallState(tuple(slots), self._host.entry)
        self._current: tuple[Session, AddressSpace]

    def __call__(self, arguments: tuple[Any, ...]) -> None:
        session = session_for(self._target, self._name)
        space = session.address_space()
        self._current = session, space
        try:
            self._state(arguments)
        finally:
            del self._current
        for kernel, packed, grid, block, lds_bytes in self._host.take_launches():
            session.launch(kernel, packed, space, grid, block, lds_bytes)

    def _fill_pointer(self, name: str, fill: Callable[[Any, Any], None], argument: Any, slot: Any) -> None:
        session, space = self._current
        fill(argument, slot)
        tensor = getattr(argument, "torch_tensor", getattr(argument, "dltensor", argument))
        if hasattr(tensor, "__dlpack__"):
            slot.value = space.place(name, view_of(tensor))
        elif slot.value:
            view = getattr(argument, "_emulated_view", None) or session.addresses.hold(slot.value)
            if view is None:
                raise ValueError(
                    f"{name} is the address {slot.value:#x} of no known CPU tensor; pass it to run.register"
                )
            slot.value += space.place(name, view) - view.pointer


@cache
def _toolkit() -> str:
    """FlyDSL ships no device libraries, which its math functions need. Triton's wheel does."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        return ""
    libraries = Path(triton.origin).parent / "backends" / "amd" / "lib"
    # The path is part of FlyDSL's cache key, so it has to be the same in every process.
    root = Path.home() / ".cache" / "narrowgemm_emulator" / hashlib.sha256(bytes(libraries)).hexdigest()[:16]
    (root / "amdgcn").mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (root / "amdgcn" / "bitcode").symlink_to(libraries)
    return f' toolkit="{root}"'


@cache
def _originals() -> dict[str, Any]:
    from flydsl.compiler.backends.rocm import RocmBackend

    return {
        "backend": RocmBackend,
        "fragments": RocmBackend.pipeline_fragments,
        "compile": jit_function.MlirCompiler.compile,
        "spec": jit_function._build_call_spec,
        "pointer": jit_argument.PointerJitArg.__init__,
    }


def _fragments(backend: Any, **options: Any) -> list[str]:
    """From 0.5.0 on the pipeline is in the cache key, so these builds never mix with a GPU's."""
    return [*_originals()["fragments"](backend, **options)[:-1], f"gpu-module-to-binary{{format=isa{_toolkit()}}}"]


def _separate_cache() -> dict[str, str]:
    """0.4.1 would serve our assembly to a GPU, and a GPU's code to us, from one folder."""
    folder = env.runtime.cache_dir
    if not flydsl.__version__.startswith("0.4.") or not folder or Path(folder).name == "emulated":
        return {}
    return {"FLYDSL_RUNTIME_CACHE_DIR": str(Path(folder, "emulated"))}


def _named_spec(signature: Any, arguments: Any) -> _NamedSpec:
    spec = _NamedSpec(_originals()["spec"](signature, arguments))
    spec.parameters = list(signature.parameters.values())
    return spec


def _is_null(value: Any) -> bool:
    return isinstance(value, jit_argument.PointerJitArg) and value.pointer.value is None


def _is_live(value: Any) -> bool:
    return isinstance(value, jit_argument.PointerJitArg | jit_argument.MemRefJitArg) and not _is_null(value)


def _is_placeholder(value: Any, *, allow_null_pointers: bool = False) -> bool:
    """FlyDSL takes CPU tensors for placeholders, and `flyc.compile` would then skip its first launch."""
    return _is_null(value) and not allow_null_pointers


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise Unsupported(f"flydsl is {flydsl.__version__}; the emulator's hooks need {' or '.join(_VERSIONS)}")


@contextmanager
def intercept(session: Session) -> Iterator[None]:
    if flydsl.__version__.partition("+")[0] not in _VERSIONS:
        with replaced(jit_function.JitFunction, __call__=_refuse):
            yield
        return
    originals, target = _originals(), session.target.name

    def compile_module(source: Any, *, func_name: str, **options: Any) -> Any:
        """0.5.0 passes a module's text, and 0.4.1 the module."""
        text = source if isinstance(source, str) else source.operation.get_asm(enable_debug_info=True)

        def build() -> str:
            with jit_function._create_mlir_context():  # the parent's has threads that the fork left behind
                given = text if text is source else ir.Module.parse(text)
                return str(originals["compile"](given, func_name=func_name, **options))

        try:
            return ir.Module.parse(compile_apart(func_name, build, session.limits.compile_seconds))
        except Exception as error:
            if "amdgcn bitcode" in str(error):
                error.add_note("The device libraries come with triton; install narrowgemm-emulator's [triton] extra.")
            raise

    def bind_pointer(pointer: Any, *args: Any, **kwargs: Any) -> None:
        originals["pointer"](pointer, *args, **kwargs)
        pointer._emulated_view = session.addresses.hold(pointer.pointer.value or 0)

    with (
        environment(FLYDSL_GPU_ARCH=target, ARCH=target, FLYDSL_DEBUG_ENABLE_DEBUG_INFO="1", COMPILE_ONLY="0"),
        environment(**_separate_cache()),
        replaced(originals["backend"], pipeline_fragments=_fragments),
        replaced(jit_function.MlirCompiler, compile=staticmethod(compile_module)),
        replaced(jit_argument.PointerJitArg, __init__=bind_pointer),
        replaced(
            jit_function,
            _build_call_spec=_named_spec,
            _call_state_from_spec=partial(_Call, target),
            _is_compile_placeholder=_is_placeholder,
            _has_live_device_argument=_is_live,
        ),
    ):
        yield
