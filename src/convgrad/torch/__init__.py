"""Run an existing PyTorch model's CPU convolutions on convgrad's kernels.

>>> import torch, convgrad.torch
>>> layer = torch.nn.Conv2d(16, 16, 3)
>>> with convgrad.torch.enabled():
...     layer(torch.randn(4, 16, 32, 32)).sum().backward()
>>> [(route.operation, route.kernel) for route in convgrad.torch.report()]
[('forward', 'convgrad'), ('backward', 'convgrad')]
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "convgrad.torch needs PyTorch: pip install 'convgrad[torch]'", name="torch"
    )

from convgrad.torch.layers import DeformConv2d, PointConv, PointConvTranspose
from convgrad.torch.override import disable, enable, enabled, report
from convgrad.torch.routes import Report, Route
from convgrad.torch.samplers import register_opacus

__all__ = [
    "DeformConv2d",
    "PointConv",
    "PointConvTranspose",
    "Report",
    "Route",
    "disable",
    "enable",
    "enabled",
    "register_opacus",
    "report",
]
