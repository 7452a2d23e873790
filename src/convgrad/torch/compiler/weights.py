"""A region's weights, folded with the layers after them and packed, for as long as they last."""

import operator
import os
import threading
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from convgrad.cpu import PackedWeight
from convgrad.cpu.pointwise.fingerprint import Fingerprint, is_read_whole
from convgrad.cpu.pointwise.sweep import Order
from convgrad.cpu.runtime.tapes import NOW
from convgrad.geometry import Array
from convgrad.torch.compiler.constants import Derive
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.recordings import Recordings
from convgrad.torch.compiler.steps import Step
from convgrad.torch.host import Tensor, address_of, to_array

Marks = tuple[list[int], bytes]
"""The versions of the tensors that are counted, and the fingerprint of all."""


class Layer:
    def __init__(
        self, step: Conv, is_cold: bool, weight: Array, bias: Any, lengths: Any, *lines: Any
    ) -> None:
        self._step, self._is_cold, self._bias, self._lines = step, is_cold, bias, lines
        self._normed = None if lengths is None else (weight, lengths)
        weight = weight if lengths is None else np.empty_like(weight)
        self._packed: dict[tuple[int, ...], PackedWeight] = {}
        self.weight, self.bias, self.scale = weight, bias, None
        if step.folded:
            self.bias, self.scale = np.empty((2, step.channels(weight)), weight.dtype)
        self.renew()

    @np.errstate(all="ignore")
    def renew(self) -> None:
        if self._normed:
            # PyTorch's own sums follow its thread count. To it, the axis -1 means none.
            (direction, lengths), axis = self._normed, self._step.normed or 0
            own = None if axis == -1 else axis % direction.ndim
            others = tuple(a for a in range(direction.ndim) if a != own)
            squares = np.square(direction, dtype=float).sum(others, keepdims=True)
            self.weight[...] = direction * (lengths / np.sqrt(squares))
        if self.scale is not None:
            scale, shift = np.ones(1), np.zeros(1) + (0 if self._bias is None else self._bias)
            for number, affine in enumerate(self._step.folded or ()):
                weight, bias, mean, variance = self._lines[4 * number :][:4]
                factor = 1 if weight is None else weight.ravel()
                if affine.normalises:
                    factor, shift = (
                        factor / np.sqrt(variance + np.float64(affine.eps)),
                        shift - mean,
                    )
                scale, shift = (
                    scale * factor,
                    shift * factor + (0 if bias is None else bias.ravel()),
                )
            self.scale[...], self.bias[...] = scale, shift
        for packed in list(self._packed.values()):
            packed.renew()

    def packed(self, view: Array) -> PackedWeight:
        """The forms of the weight, as a step has transposed it."""
        return self._forms(view, self.bias, self.scale)

    def part(self, order: Order, channels: slice) -> tuple[Array, Any, Any, PackedWeight]:
        """The weight, bias, scale and forms for some of the result's channels."""
        bias, scale = (None if line is None else line[channels] for line in (self.bias, self.scale))
        view = self.weight[channels].transpose(order)
        return view, bias, scale, self._forms(view, bias, scale)

    def _forms(self, view: Array, bias: Any, scale: Any) -> PackedWeight:
        key = view.ctypes.data, *view.shape, *view.strides
        return self._packed.setdefault(
            key, PackedWeight(None, view, bias, scale, is_cold=self._is_cold)
        )


class Norm:
    """The table of a batch norm or a scaling of channels that no convolution takes in."""

    def __init__(self, step: Finish, *lines: Any) -> None:
        assert step.affine
        dtype = next(line.dtype for line in lines if line is not None)
        self._affine, self._cell, self._lines = step.affine, np.empty(step.kept_for, dtype), lines
        self.table = self._tabulate().copy()

    def _tabulate(self) -> Any:
        return self._affine.table(NOW, self._cell, None, *self._lines)[0]

    def renew(self) -> None:
        self.table[...] = self._tabulate()


class Weights:
    """It holds the tensors' memory, but not the tensors, so that their end can be its own."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        uses: dict[Any, list[Any]],
        derive: Derive | None,
        is_cold: bool,
    ) -> None:
        """`uses` has each step's operands, by their numbers among the tensors and the derived."""
        self._addresses, self._uses = list(map(address_of, tensors)), uses
        # A view of its own keeps the memory, even if the tensor's storage is given another.
        arrays = [to_array(tensor.detach()) for tensor in tensors]
        self._counted = [
            not (tensor.is_inference() or is_read_whole(array))
            for tensor, array in zip(tensors, arrays, strict=True)
        ]
        self._fingerprint = Fingerprint(arrays) if arrays else None
        self._marks: Marks | None = self._look(tensors)
        self._locks: dict[int, threading.Lock] = {}  # by process, so no fork inherits one held
        self.layers: dict[Step, Layer] = {}
        self.norms: dict[Step, Norm] = {}
        self._derive = derive
        self._derived = [array.copy() for array in self._derive_from(tensors)]
        self.arrays = arrays + self._derived
        for step, places in uses.items():
            given: list[Any] = [None if place is None else self.arrays[place] for place in places]
            if isinstance(step, Conv):
                self.layers[step] = layer = Layer(step, is_cold, *given)
                self.arrays += [a for a in (layer.weight, layer.bias, layer.scale) if a is not None]
            else:
                self.norms[step] = norm = Norm(step, *given)
                self.arrays.append(norm.table)
        self.recordings = Recordings(max_bytes=32 << 20)
        self.endings: object = None
        """Weak references, by which the end of a tensor drops this from its region."""

    def _derive_from(self, tensors: Sequence[Tensor]) -> list[Array]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return list(map(to_array, self._derive(*tensors))) if self._derive else []

    def _look(self, tensors: Sequence[Tensor]) -> Marks:
        """PyTorch counts writes, but not those through `.data`, NumPy or its own batch norm."""
        versions = list(map(_VERSION, compress(tensors, self._counted)))
        return versions, self._fingerprint() if self._fingerprint else b""

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Catch up with the tensors' values. False means that they have moved."""
        if list(map(address_of, tensors)) != self._addresses:
            return False
        if (marks := self._look(tensors)) != self._marks:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if marks != self._marks:
                    old, self._marks = self._marks, None  # Ctrl-C may come before the end.
                    self._renew(tensors, old and self._changed(old, marks))
                    self._marks = marks
        return True

    def _changed(self, old: Marks, new: Marks) -> list[bool]:
        before, after = (np.frombuffer(each[1], np.uint8) for each in (old, new))
        changed = (before != after).reshape(len(self._counted), -1).any(1)
        changed[self._counted] |= np.not_equal(old[0], new[0])
        return list(changed)

    def _renew(self, tensors: Sequence[Tensor], known: list[bool] | None) -> None:
        """What follows from the tensors that are `known` to have changed, or else all."""
        changed = known or [True] * len(tensors)
        for old, new in zip(self._derived, self._derive_from(tensors), strict=True):
            changed.append(not known or old.tobytes() != new.tobytes())
            old[...] = new
        for step, places in self._uses.items():
            if any(place is not None and changed[place] for place in places):
                (self.layers.get(step) or self.norms[step]).renew()


_VERSION = operator.attrgetter("_version")
