"""`python -m gates.gpu ARCH` fails unless that GPU is here and every one of its kernels can be compiled."""

import sys

from narrowgemm._bench import machine

from .subjects import GateError, subjects


def require_gpu(arch):
    if (found := machine.present_target()) != arch:
        raise GateError(f"{arch} was asked for, and this machine has {found or 'no GPU'}")


if __name__ == "__main__":
    try:
        require_gpu(sys.argv[1])
        print(f"{sys.argv[1]}: {len({subject.kernel for subject in subjects(sys.argv[1])})} kernels are ready")
    except GateError as error:
        sys.exit(str(error))
