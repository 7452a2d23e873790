"""A PyTorch that lacks something gets one warning, and does the work itself."""

import contextlib
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional

import convgrad as cg
from convgrad.torch import enabled, host, needs, primitive, report


class Without:
    """Stands in for a module or class, less some dotted names. PyTorch itself still sees them."""

    def __init__(self, real, hidden):
        self._real, self._hidden = real, hidden

    def __getattr__(self, name):
        if name in self._hidden:
            raise AttributeError(name)
        below = [n.partition(".")[2] for n in self._hidden if n.startswith(f"{name}.")]
        return Without(getattr(self._real, name), below) if below else getattr(self._real, name)


@contextlib.contextmanager
def hidden(names):
    """Yield the warnings given while the adapter cannot see `names`."""
    needs.are_met.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.callback(needs.are_met.cache_clear)
        for module in ("needs", "host", "override", "plans", "primitive"):
            stack.enter_context(mock.patch(f"convgrad.torch.{module}.torch", Without(torch, names)))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield caught


def step(conv, pool):
    torch.manual_seed(0)
    x, weight = (torch.randn(2, 2, n, requires_grad=True) for n in (8, 3))
    y = pool(conv(x, weight), 2)
    return y, *torch.autograd.grad(y.square().sum(), (x, weight))


@pytest.mark.parametrize("names", needs.NEEDS["enable()"])
def test_the_override_stays_off(names):
    expected = step(functional.conv1d, functional.max_pool1d)
    with enabled():
        pass  # empties the report
    with hidden(names.split()) as caught:
        for _ in range(2):
            with enabled(always=True):
                actual = step(functional.conv1d, functional.max_pool1d)
    (warning,) = caught
    assert f"lacks torch.{names.split()[0]}," in str(warning.message)
    assert not report()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("names", needs.NEEDS["functions"])
def test_the_functions_use_pytorchs_kernels(names):
    with hidden(names.split()) as caught, mock.patch.object(primitive, "_run") as kernels:
        actual = step(cg.conv, cg.max_pool)
    (warning,) = caught
    assert f"lacks torch.{names.split()[0]}," in str(warning.message)
    assert not kernels.called
    torch.testing.assert_close(actual, step(functional.conv1d, functional.max_pool1d))


@pytest.mark.parametrize("name", ["_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy"])
def test_the_compiler_is_kept_out_by_public_means(name):
    def is_compiling():
        return torch.compiler.is_compiling()

    with hidden([f"_C._dynamo.eval_frame.{name}"]):
        inner = host.untraced(is_compiling)
    torch.compiler.reset()
    outer = torch.compile(
        lambda x: x + inner() + 2 * torch.compiler.is_compiling(), backend="eager"
    )
    assert outer(torch.zeros(())) == 2


def test_every_private_name_is_probed():
    listed = {name for part in needs.NEEDS.values() for names in part for name in names.split()}
    listed |= {"_C._dynamo.eval_frame", "_C.__file__", "__file__", "__version__"}
    for path in Path(needs.__file__).parent.glob("*.py"):
        used = re.findall(r"\btorch\.((?:\w+\.)*_[\w.]*\w)", path.read_text("utf-8"))
        assert set(used) <= listed, path.name


def test_the_version_number_is_not_consulted(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with hidden([]) as caught, enabled(always=True):
        step(functional.conv1d, cg.max_pool)
    assert (caught, report().calls("convgrad")) == ([], 2)
