"""Standing in for PyTorch's two CPU convolution kernels, and with `vision` for torchvision's.

They sit below autograd, autocast, `torch.func` and the compiler, so all of those keep their own
rules and reach us only with plain tensors.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convgrad.geometry.options import parse_flag, parse_general_algorithm
from convgrad.ops.dense import plans as _plans
from convgrad.process import undisturbed
from convgrad.torch import needs, plans, vision
from convgrad.torch.host import Tensor, untraced
from convgrad.torch.plans import Options, Settings
from convgrad.torch.routes import Report, Tally

_FORWARD, _BACKWARD = "aten::convolution", "aten::convolution_backward"


def _key(a: Tensor, b: Tensor, c: Tensor, options: Any, settings: Settings) -> Hashable:
    """One flat tuple, which is the quickest to make and to compare."""
    stride, padding, dilation, transposed, extra, groups = options
    return (
        *(a.shape, a.stride(), a.dtype, b.shape, b.stride(), b.dtype),
        c is None or (c.shape, c.stride(), c.dtype),
        *(*stride, None, *padding, None, *dilation, None, *extra, transposed, groups, settings),
        # These two sway PyTorch's choice of kernel, and with it the results' memory format.
        *(torch.get_num_threads() > 1, torch._C._get_mkldnn_enabled()),
    )


def _current_kernels() -> list[Any]:
    return [torch.library.get_kernel(name, "CPU") for name in (_FORWARD, _BACKWARD)]


class _Override:
    def __init__(self) -> None:
        self.tally = Tally()
        self._libraries: list[Any] = []
        # None during a change, so that one cut short by an exception is made again.
        self._installed: bool | None = False
        # The settings outside any block, then those of each open block. The last ones hold, and
        # None is off. This is no stack: blocks on different threads may end in any order.
        self._scopes: dict[object, Settings | None] = {None: None}
        # PyTorch frees a kernel when it is removed, though another thread may have looked it up
        # and be waiting for the GIL. So the latest ones are kept alive. So are their libraries,
        # whose finalizers would swallow a Ctrl-C.
        self._retired: deque[Any] = deque(maxlen=1024)

    def switch(self, settings: Settings | None) -> None:
        """Change the settings of the newest scope."""
        self._change(lambda: self._scopes.update({next(reversed(self._scopes)): settings}))

    @contextmanager
    def scope(self, settings: Settings) -> Iterator[None]:
        token = object()
        try:
            self._change(lambda: self._scopes.update({token: settings}))
            yield
        finally:
            self._change(lambda: self._scopes.pop(token, None))

    def _change(self, edit: Callable[[], object]) -> None:
        """A signal handler may want to switch too, and a fork must not copy half a change."""
        undisturbed(lambda: self._apply(edit))

    def _apply(self, edit: Callable[[], object]) -> None:
        edit()
        if settings := next(reversed(self._scopes.values())):
            self._settings = settings  # Never cleared: a call in flight may outlast `disable`.
        wanted = settings is not None and needs.are_met("enable()")
        if wanted == self._installed:
            return
        self._installed = None
        if self._libraries:
            self._retired.append((self._libraries, _current_kernels(), vision.current_kernels()))
            for library in self._libraries:
                library._destroy()
            self._libraries = []
        if wanted:
            self._install()
        self._installed = wanted

    def _install(self) -> None:
        self.tally = Tally()
        self._original_forward, self._original_backward = _current_kernels()
        self._libraries = [torch.library.Library(name, "IMPL") for name in ("aten", "torchvision")]
        self._libraries[0].impl(_FORWARD, self._forward, "CPU", with_keyset=True)
        self._libraries[0].impl(_BACKWARD, self._backward, "CPU", with_keyset=True)
        vision.install(self._libraries[1], self.tally, lambda: self._settings)

    @untraced
    def _forward(self, keys: Any, x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Any:
        if torch._C._is_tracing():  # The tracer records only what the original kernel calls.
            self.tally.add("forward", "any shape", "under torch.jit.trace")
            return self._original_forward.call_boxed(keys, x, weight, bias, *options)
        settings = self._settings
        key = _key(x, weight, bias, options, settings)
        plan = _plans.get(key) or _plans.add(
            key, plans.forward(x, weight, bias, Options(*options), settings)
        )
        self.tally.add("forward", plan.layer, plan.reason)
        if plan.run is None:
            return self._original_forward.call_boxed(keys, x, weight, bias, *options)
        return plan.run(x, weight, bias)

    @untraced
    def _backward(self, keys: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
        _bias_shape, *options, wanted = rest
        settings = self._settings
        key = _key(grad, x, weight, options, settings), *wanted
        plan = _plans.get(key) or _plans.add(
            key, plans.backward(grad, x, weight, Options(*options), wanted, settings)
        )
        self.tally.add("backward", plan.layer, plan.reason)
        if plan.run is None:
            return self._original_backward.call_boxed(keys, grad, x, weight, *rest)
        return plan.run(grad, x, weight)


_override = _Override()


def tally() -> Tally:
    return _override.tally


def _settings(algorithm: str, always: bool) -> Settings:
    return Settings(parse_general_algorithm(algorithm), parse_flag("always", always))


def enable(*, algorithm: str = "auto", always: bool = False) -> None:
    """Run PyTorch's CPU convolutions and their gradients on convgrad, in the whole process.

    That includes `torchvision.ops.deform_conv2d`.

    >>> enable()
    >>> torch.nn.Conv2d(16, 32, 3)(torch.randn(4, 16, 32, 32)).shape
    torch.Size([4, 32, 30, 30])
    >>> disable()

    Args:
        algorithm: "direct" rules out Winograd and FFT, so each result is its defining sum.
        always: Also serve the calls on which PyTorch's own kernel is expected to be faster.
    """
    _override.switch(_settings(algorithm, always))


def disable() -> None:
    """Give PyTorch its own kernels back. It does nothing if it has them already."""
    _override.switch(None)


@contextmanager
def enabled(*, algorithm: str = "auto", always: bool = False) -> Iterator[None]:
    """`enable` for the length of a block, and then restore what held before.

    >>> with enabled(algorithm="direct", always=True):
    ...     torch.conv1d(torch.tensor([[[1.0, 2.0, 4.0]]]), torch.tensor([[[-1.0, 1.0]]]))
    tensor([[[1., 2.]]])

    A backward pass uses the kernels that are in place when it runs, so put it in the block too.
    """
    with _override.scope(_settings(algorithm, always)):
        yield


def report() -> Report:
    """Say which calls went to which kernel, and why, since the override was last turned on.

    Graphs compiled with `backend="convgrad"` are counted too, each run of fused layers as one.

    >>> with enabled():
    ...     _ = torch.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
    >>> print(report())
    0 calls on convgrad, 1 on PyTorch
          1  pytorch   forward   float32 [1, 1, 4] * [1, 1, 2] (too small to gain)

    Traced and frozen models, and mkldnn tensors, go around the override. Their convolutions run
    on PyTorch's kernels and are missing from the report.
    """
    return tally().report()
