"""Finds the entries of a survey that share memory."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.survey import OTHER_DEVICE, Survey

_Numbers = NDArray[np.int64]


def sharing_memory(survey: Survey) -> Iterator[tuple[int, int]]:
    """Pairs of entries with a byte in common. Those on other accelerators are not looked at."""
    outlines = [
        DeviceArray(0, form.extent, form.strides, form.dtype, 0, None) for form in survey.forms
    ]
    known = [form.nbytes > 0 and form.device != OTHER_DEVICE for form in survey.forms]
    if not any(known):
        return
    reach = np.array([o.bounds() if k else (0, 0) for o, k in zip(outlines, known, strict=True)])
    entries = np.flatnonzero(np.array(known)[survey.form_of])
    low, high = survey.addresses[entries] + reach[survey.form_of[entries]].T
    for places in _overlapping(low, high):
        near = entries[places]
        patterns = [outlines[form].pattern() for form in survey.form_of[near].tolist()]
        for group in _same_columns(survey.addresses[near], patterns):
            arrays = {entry: _at(survey, entry) for entry in near[group].tolist()}
            for a, b in itertools.combinations(arrays, 2):
                if arrays[a].shares_memory(arrays[b]):
                    yield a, b


def _at(survey: Survey, entry: int) -> DeviceArray:
    form, address = survey.forms[survey.form_of[entry]], int(survey.addresses[entry])
    return DeviceArray(address, form.extent, form.strides, form.dtype, 0, None)


def _overlapping(low: _Numbers, high: _Numbers) -> list[_Numbers]:
    """The places of each set of two or more intervals that overlap in a chain."""
    order = np.argsort(low)
    joins = low[order][1:] < np.maximum.accumulate(high[order])[:-1]
    edges = np.flatnonzero(np.diff(joins, prepend=False, append=False))
    return [order[start : stop + 1] for start, stop in edges.reshape(-1, 2).tolist()]


def _same_columns(
    addresses: _Numbers, patterns: list[tuple[list[tuple[int, int]], int]]
) -> list[_Numbers]:
    """Many views of one matrix's columns interleave, and are told apart by their place in a row."""
    everything = [np.arange(len(addresses))]
    if not (pitch := math.gcd(*(stride for loops, _ in patterns for _, stride in loops))):
        return everything
    low = (addresses - addresses.min()) % pitch
    high = low + [run for _, run in patterns]
    return _overlapping(low, high) if high.max() <= pitch else everything
