"""Runs the tests of packages/vllm in an environment of their own, with narrowgemm installed from wheels.

    python ci/vllm_session.py ENVIRONMENT TORCH TRITON [pytest's arguments]

vLLM's wheel is a CUDA build that pins another torch. Its Python side runs on a CPU without that torch, and without
the GPU libraries that it lists after it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parents[1]
VLLM = "vllm==0.36.0"
PACKAGES = ["reference", *(f"packages/{name}" for name in ("formats", "narrowgemm", "triton", "gluon", "vllm"))]
_REQUIREMENTS = "import importlib.metadata as m; print(*m.requires('vllm'), sep='\\n')"


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def create(environment, pins):
    python, stamp = environment / "bin" / "python", environment / "installed"
    if not stamp.exists() or stamp.read_text() != repr([VLLM, *pins]):
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        pip(python, "install", "--no-compile", "--no-deps", VLLM)
        listed = subprocess.check_output([python, "-c", _REQUIREMENTS], text=True).splitlines()
        needed = takewhile(lambda requirement: not requirement.startswith("torch=="), listed)
        pip(python, "install", "--no-compile", "--no-warn-conflicts", *needed, *pins, "pytest", "pytest-xdist")
        stamp.write_text(repr([VLLM, *pins]))
    return python


def install_ours(python):
    """From copies, so that no build leaves files in the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        leftovers, wheels = shutil.ignore_patterns("tests", "build", "*.egg-info", "__pycache__"), Path(folder, "dist")
        copies = [shutil.copytree(ROOT / package, Path(folder, package), ignore=leftovers) for package in PACKAGES]
        pip(python, "wheel", "--no-deps", "--wheel-dir", wheels, *copies)
        pip(python, "install", "--no-deps", "--force-reinstall", *wheels.iterdir())
        pip(python, "install", "--no-compile", "--no-warn-conflicts", "--find-links", wheels, "narrowgemm-vllm")


def main(environment, torch, triton, *arguments):
    python = create(Path(environment), [torch, triton])
    install_ours(python)
    tests = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal", "packages/vllm/tests/engine", *arguments]
    # The checkout's own package metadata names back ends that this environment lacks.
    return subprocess.run(tests, cwd=ROOT, env=os.environ | {"PYTHONSAFEPATH": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
