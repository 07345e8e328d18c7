"""A digest of the source behind a back end's kernels. A result that carries another digest is stale."""

import hashlib
from importlib.resources import files

_PACKAGES = {
    "triton": ["narrowgemm_triton"],
    "gluon": ["narrowgemm_triton", "narrowgemm_gluon"],
    "flydsl": ["narrowgemm_flydsl"],
}
_FOLDERS = {"sm90": {"sm90"}, "gfx950": {"amd", "gfx950"}, "gfx1250": {"amd", "gfx1250"}}


def source_digest(backend, target):
    foreign, digest = set().union(*_FOLDERS.values()) - _FOLDERS[target], hashlib.sha256()
    for root in map(files, _PACKAGES[backend]):
        for path in sorted(root.rglob("*.py")):
            if foreign.isdisjoint(path.relative_to(root).parts):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
