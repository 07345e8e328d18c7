"""transformers' rules for renaming, stacking and splitting a checkpoint's tensors, applied to quantized weights too."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from .._checkpoints.checkpoint import Checkpoint, Form
from .._checkpoints.fitting import float_state, module_of
from .._checkpoints.rows import gather_rows
from .._checkpoints.weights import Derived, Source, StoredWeight, Weight, value_of
from ..nn._replace import oriented, weight_names


class _Target(NamedTuple):
    """A stored tensor's place in the model, and the converter that it takes on the way, if any."""

    name: str
    converter: Any = None
    pattern: str | None = None


@dataclass
class _Conversion:
    """One run of a converter. `inputs` has each stored name with the pattern that it matched, in natural order."""

    model: Any
    converter: Any
    first_output: str
    inputs: dict[str, str | None] = field(default_factory=dict)

    def outputs(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [self.first_output.replace(patterns[0], pattern) for pattern in patterns]

    def run(self, tensors: Mapping[str, Source], output: str) -> torch.Tensor:
        converter = deepcopy(self.converter)
        for name, pattern in self.inputs.items():
            converter.add_tensor(self.first_output, name, pattern, partial(value_of, tensors[name]))
        try:
            result = converter.convert(self.first_output, model=self.model, config=self.model.config)[output]
        except (RuntimeError, IndexError, KeyError) as error:
            raise ValueError(
                f"{output!r} cannot be made from {next(iter(self.inputs))!r} and its like: {error}"
            ) from None
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]

    def run_quantized(self, stored: Mapping[str, StoredWeight], output: str) -> Weight:
        """The converter runs on stand-ins that number the weights' rows, which shows where each row goes."""
        weights, stand_ins, count = [], {}, 0
        for name in self.inputs:
            if name not in stored:
                raise ValueError(f"{name!r} is unquantized, but it is joined with quantized matrices")
            try:
                weights.append(stored[name].read())
            except ValueError as error:
                raise ValueError(f"{module_of(name)!r}: {error}") from None
            numbers = torch.arange(count, count + weights[-1].values.shape[0], device="cpu")
            stand_ins[name], count = torch.stack([numbers, ~numbers], 1), count + len(numbers)
        moved = self.run(stand_ins, output)
        if not isinstance(self.converter, _ExpertsConverter):
            moved = oriented(self.model.get_submodule(module_of(output)), moved)
        matrices = all(len(weight.values.shape) == 2 for weight in weights)
        if not matrices or moved.shape[-1] != 2 or not torch.equal(moved[..., 0], ~moved[..., 1]):
            raise ValueError("transformers rearranges its columns as it loads, which its scales cannot follow")
        return gather_rows(weights, moved[..., 0])


class _ExpertsConverter(loading.WeightConverter):  # type: ignore[misc]
    """Gives `[E, N, K]`, whichever way round the float module holds its experts."""

    __slots__ = ()


def _experts_converters(model: torch.nn.Module) -> list[Any]:
    """Quantizers store each expert apart even where the original has them stacked, so that transformers has no rule."""
    stack, join = loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)
    converters = [
        _ExpertsConverter(f".experts.*.{name}.{part}", f".experts.{name}{suffix}", [stack])
        for name in ("gate_up_proj", "down_proj")
        for part, suffix in (("weight", ""), ("bias", "_bias"))
    ]
    if all(getattr(module, "is_concatenated", True) for module in model.modules() if len(weight_names(module)) > 1):
        halves = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
        converters.append(_ExpertsConverter(halves, ".experts.gate_up_proj", [stack, join]))
    return converters


class _Names:
    def __init__(self, model: Any, rules: Sequence[Any], form: Form) -> None:
        self.state, self.prefix, self.form = float_state(model), model.base_model_prefix, form
        self.renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self.for_experts = _experts_converters(model)

    def _by(self, name: str, renamings: list[Any], converters: list[Any]) -> _Target:
        renamed, pattern = loading.rename_source_key(name, renamings, converters, self.prefix, self.state)
        return _Target(
            renamed, next((rule for rule in converters[::-1] if pattern in rule.source_patterns), None), pattern
        )

    def target(self, name: str, quantized: bool) -> _Target:
        """The first way that leads to a name of the model's. For an original, the first two are transformers' own."""
        if self.form is Form.STATE_DICT and name in self.state:
            return _Target(name)
        ways: list[tuple[str, list[Any], list[Any]]] = [(name, self.renamings, self.converters), (name, [], [])]
        if self.form is not Form.ORIGINAL:
            ways = [(name, self.renamings, []), *ways[::-1]]
        if quantized or name.endswith(".bias"):
            ways.append((name, self.renamings, self.for_experts))
        if quantized:
            ways.append((name.removesuffix(".weight"), self.renamings, []))  # a stack, which is no module
        targets = (self._by(*way) for way in ways)
        return next((target for target in targets if target.name in self.state), _Target(name))


def in_model_names(model: Any, checkpoint: Checkpoint, rules: Sequence[Any] | None = None) -> Checkpoint:
    """What has no place in the model keeps its stored name. Nothing is read yet."""
    names = _Names(model, get_model_conversion_mapping(model) if rules is None else rules, checkpoint.form)
    renamed, conversions = replace(checkpoint, tensors={}, weights={}), dict[str, _Conversion]()
    for name in sorted((*checkpoint.tensors, *checkpoint.weights), key=loading.dot_natural_key):
        target = names.target(name, name in checkpoint.weights)
        if target.converter is not None:
            conversion = conversions.setdefault(target.name, _Conversion(model, target.converter, target.name))
            conversion.inputs[name] = target.pattern
        elif name in checkpoint.weights:
            renamed.weights[target.name] = checkpoint.weights[name]
        else:
            renamed.tensors[target.name] = checkpoint.tensors[name]
    for conversion in conversions.values():
        sizes = [checkpoint.weights[name].nbytes for name in conversion.inputs if name in checkpoint.weights]
        outputs = conversion.outputs()
        for output in outputs:
            if sizes:
                read = partial(conversion.run_quantized, checkpoint.weights, output)
                renamed.weights[output] = StoredWeight(read, sum(sizes) // len(outputs))
            else:
                dtype, *others = {checkpoint.tensors[name].dtype for name in conversion.inputs}
                make = partial(conversion.run, checkpoint.tensors, output)
                renamed.tensors[output] = Derived(make, None if others else dtype)
    for name in renamed.weights:  # a rule may have given a layer's empty `weight` a stored name of its own
        if isinstance(left := renamed.tensors.get(name), torch.Tensor) and left.shape == (0,):
            del renamed.tensors[name]
    return renamed


def keep_only_renamings(model: Any) -> None:
    """`save_pretrained` reverses the rules that the model was loaded by, but cannot split or permute packed codes."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:  # the rules that transformers takes for a model that it did not load
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if type(rule).__name__ != "PrefixChange"]
    model._weight_conversions = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]


def stored_names(model: Any, names: Sequence[str]) -> dict[str, str]:
    """The name that `save_pretrained` gives each of these, after `keep_only_renamings`."""
    reverse = [rule.reverse_transform() for rule in model._weight_conversions[::-1]]
    return {
        name: loading.rename_source_key(name, reverse, [])[0] for name in sorted(names, key=loading.dot_natural_key)
    }
