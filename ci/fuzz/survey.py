"""Asking a kernel's record which formats, layouts, features and configs it has on an architecture."""

from collections import defaultdict

from harness.usages import NoCompilerError

from .checking import CannotFuzzError
from .configs import is_split, tile_of
from .kinds import kind_of


def survey(kernel, arch):
    """For each tile: the keys that reach it unsplit, and those that reach it split. Empty for another's kernel."""
    found = defaultdict(lambda: {False: {}, True: {}})
    try:
        for key, problems in kind_of(kernel).probes(kernel, arch):
            for config in (config for problem in problems for config in kernel.configs(problem)):
                found[tile_of(config)][is_split(config)][key] = None
    except NoCompilerError as error:
        raise CannotFuzzError(str(error)) from None
    if not found and f".{arch}." in kernel.name:
        raise CannotFuzzError(f"{kernel.name} accepts none of the fuzzer's problems")
    return {tile: found[tile] for tile in sorted(found, key=str)}
