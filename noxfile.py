"""Checks of the project. They run in the environment that `./dev` makes, so torch is installed once."""

import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nox

ROOT = Path(__file__).parent
OLDEST_TRITON, NEWEST_TRITON = "3.6.0", "3.9.0"
TRITON_FOR = {"sm90": OLDEST_TRITON, "gfx950": NEWEST_TRITON, "gfx1250": NEWEST_TRITON}
AMD = ["gfx950", "gfx1250"]
OLDER_AMD_COMPILERS = {"triton": "3.8.0", "flydsl": "0.4.1"}
EXHAUSTIVE = {NEWEST_TRITON: "exhaustive and not sm90", OLDEST_TRITON: "exhaustive and (hopper or sm90)"}
SAMPLE_SECONDS = {NEWEST_TRITON: 60, OLDEST_TRITON: 20}
PACKAGES = [
    "packages/formats",
    "reference",
    *(f"packages/{name}" for name in ("narrowgemm", "triton", "gluon", "flydsl", "emulator", "vllm")),
]

nox.options.default_venv_backend = "none"
nox.options.sessions = [
    *("lint", "types", "tests", "hopper", "older_amd"),
    *("fuzz(gfx950)", "fuzz(gfx1250)", "sample", "vllm", "install"),
]


def _python(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    session.run(sys.executable, *arguments, env=env)


def _with(session: nox.Session, **versions: str) -> dict[str, str]:
    """A GPU build of torch pins its own Triton, so each compiler under test lies beside the environment."""
    folders = [Path(sys.prefix) / f"{name}-{version}" for name, version in versions.items()]
    for (name, version), folder in zip(versions.items(), folders, strict=True):
        if not (folder / name).exists():
            _python(session, "-m", "pip", "install", "-q", "--no-deps", "--target", str(folder), f"{name}=={version}")
    paths = os.pathsep.join(map(str, (*folders, ROOT / "ci")))
    return {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _pytest(session: nox.Session, markers: str, *flags: str, workers: str = "auto", **versions: str) -> None:
    usual = ["-q", "-n", workers, "--dist", "worksteal", "--benchmark-disable", "-m", markers]
    _python(session, "-m", "pytest", *usual, *flags, *session.posargs, env=_with(session, **versions))


def _for_each(architectures: list[str]) -> Callable[[Any], Any]:
    return nox.parametrize("arch", architectures, ids=architectures)


@nox.session
def lint(session: nox.Session) -> None:
    _python(session, "-m", "ruff", "check")
    _python(session, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    _python(session, "-m", "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Everything that needs no NVIDIA GPU, on the newest Triton."""
    _pytest(session, "not exhaustive and not sm90", triton=NEWEST_TRITON)


@nox.session
def hopper(session: nox.Session) -> None:
    """The Hopper kernels on the oldest Triton: compiled anywhere, and run if a GPU is here."""
    _pytest(session, "(hopper or sm90) and not exhaustive", triton=OLDEST_TRITON)


@nox.session
def older_amd(session: nox.Session) -> None:
    """The AMD kernels in the emulator, on the compilers of vLLM's ROCm image."""
    _pytest(session, "older_amd and not exhaustive", workers="auto", **OLDER_AMD_COMPILERS)


@nox.session
def sample(session: nox.Session) -> None:
    """This commit's sample of the exhaustive tests. `-- --commit ID` takes another's."""
    for triton, markers in EXHAUSTIVE.items():
        flags = ["-p", "harness.rotation", "--rotate", str(SAMPLE_SECONDS[triton]), "-rfE"]
        _pytest(session, markers, *flags, triton=triton)


@nox.session
def exhaustive(session: nox.Session) -> None:
    """Every pair of formats and every shipped config. It takes hours on two cores."""
    for triton, markers in EXHAUSTIVE.items():
        _pytest(session, markers, triton=triton)
    _pytest(session, "exhaustive and older_amd", workers="auto", **OLDER_AMD_COMPILERS)


@nox.session
@_for_each(list(TRITON_FOR))
def gpu(session: nox.Session, arch: str) -> None:
    """Every test that runs on this GPU. It fails if the GPU is absent, or a kernel declines for its compiler."""
    _python(session, "-m", "gates.gpu", arch, env=_with(session, triton=TRITON_FOR[arch]))
    _pytest(session, "gpu", workers="4", triton=TRITON_FOR[arch])


@nox.session
@_for_each(list(TRITON_FOR))
def fuzz(session: nox.Session, arch: str) -> None:
    """The short profile, on the GPU or else in the emulator. The long one is `-- --profile long`."""
    flags = ["--arch", arch, "--jobs", str(min(8, os.cpu_count() or 1)), *session.posargs]
    _python(session, "-m", "fuzz", *flags, env=_with(session, triton=TRITON_FOR[arch]))


@nox.session
@_for_each(list(TRITON_FOR))
def timed_gate(session: nox.Session, arch: str) -> None:
    """Every kernel's device time against this GPU's baseline. `-- --record` writes the baseline."""
    flags = ["--arch", arch, "--benchmark-columns", "median,iqr,rounds", *session.posargs]
    _python(session, "-m", "pytest", "ci/gates/timed.py", *flags, env=_with(session, triton=TRITON_FOR[arch]))


@nox.session
@_for_each(AMD)
def static_gate(session: nox.Session, arch: str) -> None:
    """Every kernel's assembly against this compiler's baseline, as in `tests`. `-- --record` writes the baseline."""
    check = ["pytest", "-q", "ci/tests/gates/test_static_gate.py", "-k", f"baseline and {arch}"]
    command = ["gates.static", arch] if session.posargs == ["--record"] else check + session.posargs
    _python(session, "-m", *command, env=_with(session, triton=NEWEST_TRITON))


@nox.session
def sanitize(session: nox.Session) -> None:
    """Every Hopper kernel under compute-sanitizer's memcheck, or the tool named after `--`."""
    env = _with(session, triton=OLDEST_TRITON) | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    _python(session, "-m", "gates.gpu", "sm90", env=env)
    tool = ["--tool", *(session.posargs or ["memcheck"]), "--error-exitcode", "1"]
    session.run("compute-sanitizer", *tool, sys.executable, "ci/sanitize.py", env=env)


@nox.session
@_for_each(AMD)
def rocjitsu(session: nox.Session, arch: str) -> None:
    """The GPU's tests under AMD's simulator. $ROCJITSU holds its command, up to the program to run."""
    if not (prefix := shlex.split(os.environ.get("ROCJITSU", ""))):
        session.error("set ROCJITSU to a command such as 'rocjitsu --daemon --config CONFIG.json --'")
    for command in (["gates.gpu", arch], ["pytest", "-q", "-m", "gpu and not exhaustive", *session.posargs]):
        session.run(*prefix, sys.executable, "-m", *command, env=_with(session, triton=NEWEST_TRITON))


@nox.session
def reports(session: nox.Session) -> None:
    """Write every page of reports/ that needs no GPU, from the kernels and the stored results."""
    for command in ("counts.gluon_report", "counts.flydsl_report", "fuzz.report", "benchmarks.hopper --redraw"):
        _python(session, "-m", *command.split(), env=_with(session, triton=NEWEST_TRITON))
    _python(session, "-m", "support_report", env=_with(session, triton=NEWEST_TRITON))


def _torch_pin() -> str:
    return str(tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["run"][0])


@nox.session
def vllm(session: nox.Session) -> None:
    """The vLLM plug-in, installed from wheels, in the real engine on the CPU. It has an environment of its own."""
    pins = [_torch_pin(), f"triton=={NEWEST_TRITON}"]
    _python(session, "ci/vllm_session.py", str(Path(sys.prefix) / "vllm"), *pins, *session.posargs)


_IMPORT_ALL = """
import importlib, importlib.metadata, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for point in importlib.metadata.entry_points(group="narrowgemm.backends"):
    assert point.load().kernels
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        extras = ("triton", "flydsl", "vllm", *["torch"] * package.__name__.endswith("emulator"))
        assert error.name in extras, f"{module.name} needs {error.name}"
"""
_WITHOUT_TORCH = """
import importlib.util, numpy, narrowgemm_reference as reference
assert importlib.util.find_spec("torch") is None
ones = reference.quantize(numpy.ones((2, 64), numpy.float32), "mxfp4")
assert (reference.gemm(ones, ones) == 64).all()
"""
_SMALL_MODEL = """
import torch, safetensors.torch, narrowgemm as ng
safetensors.torch.save_file({"proj.weight": torch.randn(48, 96)}, "model.safetensors")
names = {kernel.name for kernel in ng.backend.kernels()}
assert {"reference.gemm", "triton.gemm", "gluon.sm90.fp8_mxfp4", "flydsl.gfx950.a8w4"} <= names, names
assert all(path.is_file() for path in ng._dispatch.registry.shipped_tables())
"""


@nox.session
@nox.parametrize("package", PACKAGES, ids=[Path(package).name for package in PACKAGES])
def alone(session: nox.Session, package: str) -> None:
    """One package's wheel in a new environment, with only what it declares: every module that needs no extra loads."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        subprocess.run(["git", "clone", "--quiet", str(ROOT), "clone"], check=True)
        sources = [f"./clone/{source}" for source in PACKAGES]
        _python(session, "-m", "pip", "--quiet", "wheel", "--no-deps", "--wheel-dir", "dist", *sources)
        _python(session, "-m", "venv", "env")
        name = tomllib.loads((ROOT / package / "pyproject.toml").read_text())["project"]["name"]
        Path("pins.txt").write_text(_torch_pin())
        flags = ["--no-compile", "--constraint", "pins.txt", "--find-links", "dist"]
        session.run("env/bin/python", "-m", "pip", "--quiet", "install", *flags, name)
        session.run("env/bin/python", "-c", _IMPORT_ALL, name.replace("-", "_"))


@nox.session
def install(session: nox.Session) -> None:
    """The last commit, in a new environment: the torch-free packages, all packages, one wheel, and a git URL."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        subprocess.run(["git", "clone", "--quiet", str(ROOT), "clone"], check=True)
        _python(session, "-m", "venv", "env")
        pip, packages = ("env/bin/python", "-m", "pip", "--quiet"), [f"./clone/{package}" for package in PACKAGES]
        session.run(*pip, "install", *packages[:2])
        session.run("env/bin/python", "-c", _WITHOUT_TORCH)
        session.run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
        for source in (packages, [str(next(Path("dist").glob("*.whl")))], [f"git+{Path('clone').resolve().as_uri()}"]):
            session.run(*pip, "install", "--no-compile", _torch_pin(), *source)
            session.run("env/bin/python", "-c", _SMALL_MODEL)
            session.run("env/bin/narrowgemm", "layers", "model.safetensors", "--device", "cpu")
            ours = [path.name.split("-")[0] for path in Path("env").glob("lib/*/site-packages/narrowgemm*.dist-info")]
            session.run(*pip, "uninstall", "--yes", *ours)
