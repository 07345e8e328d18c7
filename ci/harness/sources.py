"""Digests of what lies behind a back end's kernels. A result that carries another digest is stale.

A digest follows what the code does. Moving a definition to another file, renaming it, and changing comments,
docstrings, imports or annotations all leave it as it was.
"""

import ast
import hashlib
from collections import defaultdict
from functools import cache
from importlib.resources import files

_PACKAGES = {
    "triton": ["narrowgemm_triton"],
    "gluon": ["narrowgemm_triton", "narrowgemm_gluon"],
    "flydsl": ["narrowgemm_flydsl"],
}
_FOLDERS = {"sm90": {"sm90"}, "gfx950": {"amd", "gfx950"}, "gfx1250": {"amd", "gfx1250"}}
_UNUSED_FOLDERS = {"gluon": {"gemm"}}  # the general GEMM, beside the launcher and the helpers that Gluon kernels share
_UNREAD_FIELDS = ("annotation", "returns", "type_comment", "ctx", "kind")


def _hash(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _is_inert(node):
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return docstring or isinstance(node, ast.Import | ast.ImportFrom)


def _bound(node):
    """The names that this node itself binds."""
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return [node.id if isinstance(node, ast.Name) else node.attr]
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [node.arg] if isinstance(node, ast.arg) else []


def _root(node):
    while isinstance(node, ast.Attribute | ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


class _Definition:
    """A top-level statement, with each of our own names replaced by its place among them.

    `shared` has the places of those that other definitions can see. Another library's names stay as they are.
    """

    def __init__(self, statement, ours, libraries):
        self._ours, self._libraries, self._places, self.shared = ours, libraries, {}, {}
        functions = [node for node in ast.walk(statement) if isinstance(node, ast.FunctionDef | ast.Lambda)]
        inner = [node for function in functions for node in ast.walk(function) if isinstance(node, ast.Name | ast.arg)]
        self._local = {name for node in inner for name in _bound(node)}
        self.shape = _hash(self._shape(statement))

    def _name(self, name, local):
        if name not in self._ours:
            return name
        place = self._places.setdefault((name, local), len(self._places))
        if not local:
            self.shared[name] = place
        return place

    def _shape(self, node, foreign=False):
        if isinstance(node, list):
            return [self._shape(item, foreign) for item in node if not _is_inert(item)]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Name | ast.arg):
            name = node.id if isinstance(node, ast.Name) else node.arg
            hint = ast.unparse(node.annotation) if getattr(node, "annotation", None) else ""
            return self._name(name, name in self._local), "constexpr" in hint
        if isinstance(node, ast.Attribute):
            return self._shape(node.value), node.attr if _root(node) in self._libraries else self._name(
                node.attr, False
            )
        if isinstance(node, ast.keyword):
            return node.arg if foreign else self._name(node.arg, True), self._shape(node.value)
        foreign = isinstance(node, ast.Call) and _root(node) in self._libraries
        return type(node).__name__, [
            self._name(value, False) if field == "name" else self._shape(value, foreign)
            for field, value in ast.iter_fields(node)
            if (field not in _UNREAD_FIELDS and value not in (None, [])) or field == "value"
        ]


def _libraries(module):
    """The names under which a module imports other projects."""
    return {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(module)
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not getattr(node, "level", 0)
        and not (getattr(node, "module", None) or "").startswith("narrowgemm")
        for alias in node.names
    }


def code_digest(sources):
    """A name of ours is known by where it is used, so that calling another of our functions changes the digest."""
    modules = [ast.parse(source) for source in sources]
    ours = {name for module in modules for node in ast.walk(module) for name in _bound(node)}
    definitions = [
        _Definition(statement, ours, libraries)
        for module, libraries in zip(modules, map(_libraries, modules), strict=True)
        for statement in module.body
        if not _is_inert(statement)
    ]
    uses = defaultdict(list)
    for definition in definitions:
        for name, place in definition.shared.items():
            uses[name].append((definition.shape, place))
    return _hash((sorted(definition.shape for definition in definitions), sorted(map(sorted, uses.values()))))


@cache
def source_digest(backend, target, tables=False):
    """With `tables`, the shipped tuned tables count too. None for a back end that lies outside this repository."""
    if backend not in _PACKAGES:
        return None
    foreign = (set().union(*_FOLDERS.values()) - _FOLDERS[target]) | _UNUSED_FOLDERS.get(backend, set())

    def texts(pattern):
        paths = [(root, path) for root in map(files, _PACKAGES[backend]) for path in root.rglob(pattern)]
        return [path.read_text() for root, path in paths if foreign.isdisjoint(path.relative_to(root).parts)]

    code = code_digest(texts("*.py"))
    return _hash((code, sorted(texts("*.csv")))) if tables else code
