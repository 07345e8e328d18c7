"""What a caller sets for a launch, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Triple = tuple[int, int, int]
Chosen = Sequence[int | tuple[int, ...]]
Workgroups = Chosen | Callable[[str, Triple], Chosen | None] | None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`waves` bounds a launch, `instructions` one wave of it, and `compile_seconds` one compilation."""

    waves: int = 1 << 18
    instructions: int = 2_000_000
    compile_seconds: float = 300

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise ValueError(f"{name} is {value!r}; a limit must be positive")


@dataclass(frozen=True, kw_only=True)
class Counts:
    """What the executed workgroups did. An instruction counts once for each wave that issues it.

    `bank_conflicts` maps the assembly line of each modelled LDS read to its extra passes over the banks. It is None
    on a target with no public bank model.
    """

    workgroups: int
    waves: int
    instructions: Mapping[str, int]
    opcodes: Mapping[str, int] = field(repr=False)
    bytes_read: int
    bytes_written: int
    lds_bytes: int
    lds_bytes_read: int
    lds_bytes_written: int
    bank_conflicts: Mapping[int, int] | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A launch that ran to its end."""

    name: str
    assembly: str = field(repr=False)
    grid: Triple
    block: Triple
    counts: Counts
