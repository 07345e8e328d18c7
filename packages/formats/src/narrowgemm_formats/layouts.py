"""A layout says where a quantized tensor's data and scales lie in memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from .format import Format, Shape
from .tiling import TILINGS, Array, Tiling


class DoesNotFitError(ValueError):
    """A layout that depends on the values cannot hold these exactly."""


class Layout(ABC):
    """`shape` is always the logical one, and data always travels as uint8."""

    name: str

    @abstractmethod
    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        """Why no tensor of this format and shape can take this layout, if so."""

    @abstractmethod
    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[Shape, Shape | None]:
        """The shapes of the data and the scales; None for scales that stay as they are."""

    @abstractmethod
    def pack(self, data: Array, scale: Array, format: Format, shape: Sequence[int]) -> tuple[Array, Array]:
        """From plain to this layout. May raise `DoesNotFitError`."""

    @abstractmethod
    def unpack(self, data: Array, scale: Array, format: Format, shape: Sequence[int]) -> tuple[Array, Array]:
        """The exact inverse of `pack`."""


@dataclass(frozen=True)
class TiledLayout(Layout):
    """Data and scales each tiled, or left plain by None. Tiled scales are e8m0."""

    name: str
    data: Tiling | None = None
    scale: Tiling | None = None

    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        if (self.data or self.scale) and len(shape) < 2:
            return "it tiles matrices, so it needs two or more dimensions"
        if self.scale and (format.scale, format.block) != ("e8m0", (1, 32)):
            return "it tiles MX scales, so it needs a format such as mxfp4 or mxfp8"
        return None

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[Shape, Shape | None]:
        data = format.data_shape(shape)
        return (
            self.data.stored_shape(data) if self.data else data,
            self.scale.stored_shape(format.scale_shape(shape)) if self.scale else None,
        )

    def pack(self, data: Array, scale: Array, format: Format, shape: Sequence[int]) -> tuple[Array, Array]:
        return (
            self.data.shuffle(data) if self.data else data,
            self.scale.shuffle(scale) if self.scale else scale,
        )

    def unpack(self, data: Array, scale: Array, format: Format, shape: Sequence[int]) -> tuple[Array, Array]:
        return (
            self.data.unshuffle(data, format.data_shape(shape)) if self.data else data,
            self.scale.unshuffle(scale, format.scale_shape(shape)) if self.scale else scale,
        )


LAYOUTS = {
    layout.name: layout
    for layout in (
        TiledLayout("plain"),
        TiledLayout("aiter_16x16", TILINGS["weight_16x16"]),
        TiledLayout("aiter_32x16", TILINGS["weight_32x16"]),
        TiledLayout("aiter_gfx950", TILINGS["weight_16x16"], TILINGS["scale_gfx950"]),
        TiledLayout("aiter_gfx950_scales", None, TILINGS["scale_gfx950"]),
        TiledLayout("aiter_gfx1250", TILINGS["weight_16x16"], TILINGS["scale_gfx1250_32x4"]),
        TiledLayout("aiter_gfx1250_scales", None, TILINGS["scale_gfx1250_32x4"]),
        TiledLayout("aiter_gfx1250_16x4", TILINGS["weight_16x16"], TILINGS["scale_gfx1250_16x4"]),
        TiledLayout("aiter_gfx1250_16x4_scales", None, TILINGS["scale_gfx1250_16x4"]),
    )
}
