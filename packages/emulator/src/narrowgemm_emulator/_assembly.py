"""Reads LLVM's AMDGPU assembly text: a kernel's statements, its descriptor and its argument layout."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

import yaml  # type: ignore[import-untyped, unused-ignore]

from ._errors import Unsupported

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"(?:\s+"([^"]*)")?', re.MULTILINE)
_DESCRIPTOR = re.compile(r"\.amdhsa_kernel\s+(\S+)(.*?)\.end_amdhsa_kernel", re.DOTALL)
_METADATA = re.compile(r"\.amdgpu_metadata\n(.*?)\n\s*\.end_amdgpu_metadata", re.DOTALL)
_LABEL = re.compile(r"([\w.$]+):(?:\s+|$)")
_CALLER = re.compile(r"@\[ (\S+:\d+):\d+")
# gfx1250 reaches VGPRs past 255 through a mode, and LLVM prints the register that results in a comment.
_BANKED = re.compile(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])?\s*/\*\s*(v[^*\s]+)\s*\*/")
_RAW_CODE = re.compile(r"\.(long|byte|short|quad|inst|word|rept|irp|macro|if\w*)\b")
_BARE_DESCRIPTOR = {
    "user_sgpr_kernarg_segment_ptr": 1,
    "system_sgpr_workgroup_id_x": 1,
    "system_sgpr_workgroup_id_y": 1,
    "system_sgpr_workgroup_id_z": 1,
}


class Statement(NamedTuple):
    text: str
    line: int
    source: str | None


class Slot(NamedTuple):
    kind: str
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """`descriptor` holds the `.amdhsa_*` directives without their prefix. Bare instructions have no `slots`."""

    name: str
    assembly: str
    target: str | None
    statements: tuple[Statement, ...]
    labels: dict[str, int]
    descriptor: dict[str, int]
    slots: tuple[Slot, ...] | None
    max_threads: int

    @property
    def parameters(self) -> list[Slot]:
        return [slot for slot in self.slots or () if not slot.kind.startswith("hidden_")]


@lru_cache(maxsize=64)
def read_kernel(assembly: str, name: str | None = None) -> Kernel:
    descriptors = dict(_DESCRIPTOR.findall(assembly))
    named = re.search(r'\.amdgcn_target\s+"[^"]*?(gfx[\w-]+)', assembly)
    target = named[1] if named else None
    if not descriptors:
        statements, labels = _statements(assembly, None)
        return Kernel(name or "assembly", assembly, target, statements, labels, _BARE_DESCRIPTOR, None, 1024)
    if name is None and len(descriptors) == 1:
        (name,) = descriptors
    if name is None or name not in descriptors:
        raise ValueError(f"name is {name!r}; the assembly holds {', '.join(descriptors)}")
    descriptor = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+)\s+(\d+)\s*$", descriptors[name], re.M)}
    statements, labels = _statements(assembly, name)
    slots, max_threads = None, 1024
    if metadata := _METADATA.search(assembly):
        entry = next(entry for entry in yaml.safe_load(metadata[1])["amdhsa.kernels"] if entry[".name"] == name)
        slots = tuple(Slot(arg[".value_kind"], arg[".offset"], arg[".size"]) for arg in entry.get(".args", ()))
        max_threads = entry[".max_flat_workgroup_size"]
    return Kernel(name, assembly, target, statements, labels, descriptor, slots, max_threads)


def _statements(assembly: str, entry: str | None) -> tuple[tuple[Statement, ...], dict[str, int]]:
    files = {number: str(PurePath(folder, name)) for number, folder, name in _FILE.findall(assembly)}
    statements: list[Statement] = []
    labels: dict[str, int] = {}
    source = None
    inside = entry is None
    for number, raw in enumerate(assembly.split("\n"), 1):
        text, _, comment = raw.partition(";")
        text = text.partition("//")[0].strip()
        if label := _LABEL.match(text):
            inside = inside or label[1] == entry
            labels[label[1]] = len(statements)
            text = text[label.end() :]
        if not inside or not text:
            continue
        if text.startswith((".section", ".amdhsa_kernel", ".size")):
            break
        if text.startswith(".loc"):
            _, file, line, *_ = text.split()
            if line != "0" and file in files:
                source = ", called from ".join([f"{files[file]}:{line}", *_CALLER.findall(comment)])
        elif _RAW_CODE.match(text):
            raise Unsupported(f"the directive {text!r} (assembly line {number}) is not modelled")
        elif not text.startswith("."):
            statements.append(Statement(" ".join(_BANKED.sub(r"\1", text).split()), number, source))
    if re.search(r"s_set_vgpr_msb\s+(?!0\b|0x0\b)", assembly) and not _BANKED.search(assembly):
        raise Unsupported("s_set_vgpr_msb is modelled only with LLVM's comments that name each resolved register")
    return tuple(statements), labels
