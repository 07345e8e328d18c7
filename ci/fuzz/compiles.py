"""Which kernels a plan needs compiled, told without compiling."""

from narrowgemm.backend import GemmProblem


def _unaligned(problem):
    if isinstance(problem, GemmProblem):
        a, w = problem.a, problem.w
        views = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale}
        views |= {"bias": problem.epilogue.bias, "out": problem.out}
    else:
        views = {"x": problem.x, "data": problem.out.data, "scale": problem.out.scale}
    return {name for name, view in views.items() if view and not view.aligned}


def _specialized(value, unaligned):
    """Triton tells apart 1, multiples of 16 and other integers, inside tuples too."""
    if isinstance(value, tuple):
        return tuple(_specialized(item, unaligned) for item in value)
    if isinstance(value, int):
        return value == 1, value % 16 == 0
    if hasattr(value, "block"):
        return value.pointer.dtype, value.block
    return value and (value.dtype, value.name in unaligned)


def _key(launch, unaligned):
    if hasattr(launch, "variant"):
        return launch.build, launch.variant
    arguments = (
        value if parameter.is_constexpr else _specialized(value, unaligned)
        for parameter, value in zip(launch.function.params, launch.arguments, strict=True)
        if not parameter.do_not_specialize
    )
    return launch.function.fn, *arguments, *launch.options.items()


def compiles(choice):
    unaligned = _unaligned(choice.problem)
    return {_key(launch, unaligned) for launch in choice.plan.launches}
