"""Fitting the Hopper cost model's network to measured times."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from tqdm import trange

from narrowgemm_gluon.sm90.cost import Network
from narrowgemm_gluon.sm90.workings import workings

_MEMBERS, _WIDTH, _DEPTH = 4, 128, 3
_BATCH = 128
_MATRIX_RATE, _VECTOR_RATE, _DECAY, _MOMENTUM = 0.02, 0.003, 0.05, 0.95
_FASTEST = 10  # configs of each case
_NOISE = 0.02
_OUTPUT_SCALE = 0.3


class _Table(NamedTuple):
    """A row for each case and a column for each config, fastest first. Times are logarithms."""

    features: torch.Tensor
    rough: torch.Tensor
    measured: torch.Tensor
    present: torch.Tensor


def _tabulated(cases):
    rows = []
    for problem, mode, times in cases:
        configs = sorted(times, key=times.get)[:_FASTEST]
        rough, features = workings(problem, mode, configs)
        columns = features, np.log(rough), np.log([times[config] for config in configs]), np.ones(len(configs))
        rows.append([torch.tensor(column, dtype=torch.float32) for column in columns])
    return _Table(*(torch.nn.utils.rnn.pad_sequence(column, batch_first=True) for column in zip(*rows, strict=True)))


def _loss(predicted, measured, present):
    """Errors within a case matter more than its level, fast configs' most, and a bad choice more than either."""
    behind = ((measured - measured[:, :1]) * present).clamp(max=0.5)
    weights, errors = present * ((-4 * behind).exp() + 0.03), predicted - measured
    errors = errors - 0.8 * (errors * weights).sum(1, True) / weights.sum(1, True)
    misfit = weights * functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=_NOISE, reduction="none")
    chances = (-predicted / _NOISE).masked_fill(present == 0, -torch.inf).softmax(1)
    return misfit.sum() / weights.sum() + (chances * (behind + 10 * behind**2)).sum(1).mean()


def _orthogonalized(update):
    """Muon's step. torch's own works in bf16, which is forty times slower on a CPU that lacks it."""
    update = update / (update.norm() + 1e-12)
    for _ in range(5):
        gram = update.T @ update
        update = 3.4445 * update + update @ (2.0315 * gram @ gram - 4.775 * gram)
    return update


def _member(columns, epochs, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    table = _Table(*map(torch.from_numpy, columns))
    first = torch.nn.Linear(table.features.shape[-1], _WIDTH)
    layers = [first, *(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_DEPTH - 1))]
    last, momenta = torch.zeros(_WIDTH, requires_grad=True), [torch.zeros_like(layer.weight) for layer in layers]
    vectors = torch.optim.AdamW([last, *(layer.bias for layer in layers)], betas=(0.9, 0.99), weight_decay=0)
    batches = max(1, len(table.rough) // _BATCH)
    for epoch in trange(epochs, disable=None):
        for index, batch in enumerate(torch.randperm(len(table.rough)).tensor_split(batches)):
            state = functional.silu(first(table.features[batch]))
            for layer in layers[1:]:
                state = state + functional.silu(layer(state))
            predicted = table.rough[batch] + _OUTPUT_SCALE * state @ last
            _loss(predicted, table.measured[batch], table.present[batch]).backward()
            step = epoch * batches + index
            pace = min(1, (step + 1) / 30) * (1 - step / (epochs * batches))
            vectors.param_groups[0]["lr"] = _VECTOR_RATE * pace
            vectors.step()
            vectors.zero_grad()
            for layer, momentum in zip(layers, momenta, strict=True):
                update = layer.weight.grad.lerp(momentum.lerp_(layer.weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                layer.weight.data.sub_(_orthogonalized(update) + _DECAY * layer.weight.data, alpha=_MATRIX_RATE * pace)
                layer.weight.grad = None
    later = torch.stack([layer.weight.T for layer in layers[1:]])
    weights = first.weight.T, later, torch.stack([layer.bias for layer in layers]), _OUTPUT_SCALE * last
    return [tensor.detach().half().numpy() for tensor in weights]


def fitted(cases, epochs=60):
    """Each case is a problem, its mode, and the microseconds of some of its configs."""
    table = _tabulated(cases)
    rows = table.features[table.present > 0]
    low, high, mean, spread = rows.amin(0), rows.amax(0), rows.mean(0), rows.std(0).clamp(min=0.25)
    standard = table._replace(features=(table.features - mean) / spread)
    member = partial(_member, [column.numpy() for column in standard], epochs)
    with ProcessPoolExecutor(min(_MEMBERS, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        members = list(pool.map(member, range(_MEMBERS)))
    ranges = (statistic.numpy() for statistic in (low, high, mean, spread))
    return Network(*ranges, *map(np.stack, zip(*members, strict=True)))
