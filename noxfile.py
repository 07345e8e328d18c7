"""Checks of the project. They run in the environment that `./dev` makes, so torch is installed once."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
OLDEST_TRITON, NEWEST_TRITON = "3.6.0", "3.9.0"
PACKAGES = [
    "packages/formats",
    "reference",
    *(f"packages/{name}" for name in ("narrowgemm", "triton", "gluon", "flydsl", "emulator")),
]

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests", "hopper", "install"]


def _python(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    session.run(sys.executable, *arguments, env=env)


def _pytest(session: nox.Session, triton: str, markers: str) -> None:
    """A GPU build of torch pins its own Triton, so each version under test lies beside the environment."""
    folder = Path(sys.prefix) / f"triton-{triton}"
    if not (folder / "triton").exists():
        _python(session, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), f"triton=={triton}")
    env = {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    _python(
        session, "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal", "-m", markers, *session.posargs, env=env
    )


@nox.session
def lint(session: nox.Session) -> None:
    _python(session, "-m", "ruff", "check")
    _python(session, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    _python(session, "-m", "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Everything that needs no NVIDIA card, on the newest Triton."""
    _pytest(session, NEWEST_TRITON, "not exhaustive and not sm90")


@nox.session
def hopper(session: nox.Session) -> None:
    """The Hopper kernels on the oldest Triton: compiled anywhere, and run if a card is here."""
    _pytest(session, OLDEST_TRITON, "(hopper or sm90) and not exhaustive")


@nox.session
def exhaustive(session: nox.Session) -> None:
    """Every pair of formats and every shipped config. It takes about an hour on two cores."""
    _pytest(session, NEWEST_TRITON, "exhaustive and not sm90")
    _pytest(session, OLDEST_TRITON, "exhaustive and (hopper or sm90)")


@nox.session
def sanitize(session: nox.Session) -> None:
    """Every Hopper kernel under compute-sanitizer's memcheck, or the tool named after `--`."""
    tool = ["--tool", *(session.posargs or ["memcheck"]), "--error-exitcode", "1"]
    session.run(
        "compute-sanitizer", *tool, sys.executable, "ci/sanitize.py", env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    )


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
from narrowgemm_gluon.sm90.cost import fitted_rates
assert fitted_rates("packed8")
"""


@nox.session
def install(session: nox.Session) -> None:
    """The last commit, in a new environment: the torch-free packages, all packages, one wheel, and a git URL."""
    torch = next(pin for pin in tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["run"])
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        subprocess.run(["git", "clone", "--quiet", str(ROOT), "clone"], check=True)
        _python(session, "-m", "venv", "env")
        pip, packages = ("env/bin/python", "-m", "pip", "--quiet"), [f"./clone/{package}" for package in PACKAGES]
        session.run(*pip, "install", *packages[:2])
        session.run("env/bin/python", "-c", _WITHOUT_TORCH)
        session.run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
        for source in (packages, [str(next(Path("dist").glob("*.whl")))], [f"git+{Path('clone').resolve().as_uri()}"]):
            session.run(*pip, "install", "--no-compile", torch, *source)
            session.run("env/bin/python", "-c", _SMALL_MODEL)
            session.run("env/bin/narrowgemm", "layers", "model.safetensors", "--device", "cpu")
            ours = [path.name.split("-")[0] for path in Path("env").glob("lib/*/site-packages/narrowgemm*.dist-info")]
            session.run(*pip, "uninstall", "--yes", *ours)
