"""Which kernels a plan needs compiled, told without compiling. Alignments are traits, and so need no telling apart."""


def _specialized(value):
    """Triton tells apart 1, multiples of 16 and other integers, inside tuples too."""
    if isinstance(value, tuple):
        return tuple(map(_specialized, value))
    if isinstance(value, int):
        return value == 1, value % 16 == 0
    if hasattr(value, "block"):
        return value.pointer.dtype, value.block
    return getattr(value, "dtype", type(value))


def _key(launch):
    """None for a launch that is neither FlyDSL's nor Triton's."""
    if hasattr(launch, "variant"):
        return launch.build, launch.variant
    if not hasattr(launch, "function"):
        return None
    arguments = (
        value if parameter.is_constexpr else _specialized(value)
        for parameter, value in zip(launch.function.params, launch.arguments, strict=True)
        if not parameter.do_not_specialize
    )
    return launch.function.fn, *arguments, *launch.options.items()


def compiles(choices):
    return {_key(launch) for choice in choices for launch in choice.plan.launches}
