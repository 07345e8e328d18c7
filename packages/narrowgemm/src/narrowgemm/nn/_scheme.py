"""How one layer is quantized."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

import torch

from narrowgemm_formats import Format

from .._tensor.parts import LARGEST_HADAMARD, check_transforms

CALIBRATED: Literal["calibrated"] = "calibrated"

_FLOAT32 = torch.finfo(torch.float32)


def _format(name: str, value: Format | str) -> Format:
    try:
        return Format.of(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def check_input_scale(value: object, activations: Format | None) -> None:
    if activations is None or not (
        activations.global_scale or (activations.per_tensor and activations.scale == "float32")
    ):
        raise ValueError(
            f"input_scale is one static scale, but activations is {activations}; "
            "use fp8_tensor, bf8_tensor, int8_tensor or nvfp4"
        )
    if value != CALIBRATED and not (type(value) in (int, float) and _FLOAT32.tiny <= value <= _FLOAT32.max):  # type: ignore[operator]
        raise ValueError(f"input_scale is {value!r}; use a positive number that is a normal float32")


@dataclass(frozen=True)
class Scheme:
    """An entry of a plan. Activations of None stay unquantized.

    `input_scale` makes the activations' scale static: a number, or "calibrated" to have `quantize_model` measure
    it. The roundings are MX scale rules, as in `quantize`. `fast_accum` and `batch_invariant` are passed to `gemm`.
    `smoothing` is SmoothQuant's exponent, and `hadamard` the size of the blocks that are rotated. The activations go
    through both on every call, and the stored weight takes their inverse.
    """

    activations: Format | str | None
    weights: Format | str
    _: KW_ONLY
    input_scale: float | Literal["calibrated"] | None = None
    activation_rounding: str | None = None
    weight_rounding: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    smoothing: float | None = None
    hadamard: int | None = None

    @property
    def needs_calibration(self) -> bool:
        return self.input_scale == CALIBRATED or self.smoothing is not None

    def __post_init__(self) -> None:
        activations = None if self.activations is None else _format("activations", self.activations)
        weights = _format("weights", self.weights)
        object.__setattr__(self, "activations", activations)
        object.__setattr__(self, "weights", weights)
        weights.scale_rule(self.weight_rounding)
        if activations is not None:
            activations.scale_rule(self.activation_rounding)
        elif self.activation_rounding is not None:
            raise ValueError(f"activation_rounding is {self.activation_rounding!r}, but activations is None")
        if self.input_scale is not None:
            check_input_scale(self.input_scale, activations)
        elif activations is not None and activations.global_scale:
            raise ValueError(f"{activations} activations need a static global scale; set input_scale={CALIBRATED!r}")
        if activations is not None and activations.zero_point:
            raise ValueError(f"activations is {activations}, but zero points are for weights only")
        self._check_transforms()
        for name in ("fast_accum", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}; use True or False")
        if self.batch_invariant and activations and activations.block[0] != 1 and self.input_scale is None:
            raise ValueError(
                f"batch_invariant is set, but a dynamic {activations} scale depends on other rows; "
                "use a scale per row or per group, or a static input_scale"
            )

    def _check_transforms(self) -> None:
        check_transforms(None, self.hadamard, LARGEST_HADAMARD, torch.device("cpu"))
        if self.smoothing is not None and not (type(self.smoothing) in (int, float) and 0 <= self.smoothing <= 1):
            raise ValueError(f"smoothing is {self.smoothing!r}; use an exponent from 0 to 1, such as 0.5")
        for name in ("smoothing", "hadamard"):
            if self.activations is None and getattr(self, name) is not None:
                raise ValueError(f"{name} is part of the activations' quantizer, but activations is None")


def as_scheme(entry: object) -> Scheme:
    """From a pair, or a mapping of the fields."""
    if isinstance(entry, Scheme):
        return entry
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return Scheme(*entry)
    if not isinstance(entry, Mapping):
        raise TypeError(f"the entry is {entry!r}; use None, an (activations, weights) pair or a Scheme")
    known = [field.name for field in fields(Scheme)]
    for name in entry:
        if name not in known:
            raise ValueError(f"{name!r} is not a field of a scheme; use {', '.join(known)}")
    if not {"activations", "weights"} <= entry.keys():
        raise ValueError("a scheme needs both activations and weights; activations of None stay unquantized")
    return Scheme(**entry)
