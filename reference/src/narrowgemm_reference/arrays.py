"""The few steps in which numpy arrays and torch tensors differ, so that a bound can be computed on a GPU too."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Values = Any  # a numpy array or a torch tensor; this package does not import torch


def library(values: Values) -> Any:
    """numpy or torch, for the functions that have one name and meaning in both."""
    return np if isinstance(values, np.ndarray | np.generic) else sys.modules["torch"]


def doubles(values: Values) -> Values:
    return values.astype(np.float64, copy=False) if library(values) is np else values.double()


def zeros(shape: tuple[int, ...], like: Values) -> Values:
    """float64, on the device of `like`."""
    return np.zeros(shape) if library(like) is np else doubles(like.new_zeros(shape))


def rounded(values: Array, dtype: DTypeLike) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype)
