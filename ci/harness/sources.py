"""Digests of what lies behind a back end's kernels. A result that carries another digest is stale."""

import hashlib
from importlib.resources import files

_PACKAGES = {
    "triton": ["narrowgemm_triton"],
    "gluon": ["narrowgemm_triton", "narrowgemm_gluon"],
    "flydsl": ["narrowgemm_flydsl"],
}
_FOLDERS = {"sm90": {"sm90"}, "gfx950": {"amd", "gfx950"}, "gfx1250": {"amd", "gfx1250"}}
_HOPPER_CHOICES = {"table": ["sm90/tuned.csv"], "model": ["sm90/cost.py", "sm90/workings.py", "sm90/network.npz"]}


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def source_digest(backend, target):
    foreign = set().union(*_FOLDERS.values()) - _FOLDERS[target]
    return _digest(
        path
        for root in map(files, _PACKAGES[backend])
        for path in sorted(root.rglob("*.py"))
        if foreign.isdisjoint(path.relative_to(root).parts)
        and path.relative_to(root).as_posix() not in _HOPPER_CHOICES["model"]
    )


def hopper_choice_digests():
    """Of the files that only pick among the legal configs. They change times, and no kernel."""
    root = files("narrowgemm_gluon")
    return {part: _digest(root / name for name in names) for part, names in _HOPPER_CHOICES.items()}
