"""The two architectures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int
    lds_bytes: int

    @property
    def gfx950(self) -> bool:
        return self.name == "gfx950"


TARGETS = {target.name: target for target in (Target("gfx950", 64, 160 << 10), Target("gfx1250", 32, 320 << 10))}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target is {name!r}; use one of {', '.join(TARGETS)}")
    return TARGETS[name]
