"""What a convolution computes: its options, windows, layouts, shapes and types."""

from convgrad.geometry.convolution import Convolution
from convgrad.geometry.dtypes import result_type
from convgrad.geometry.layout import Axes
from convgrad.geometry.op import Epilogue, Kind, Op
from convgrad.geometry.operands import (
    GRADIENT_NAMES,
    Array,
    Gradients,
    as_array,
    check_out,
    parse_wrt,
)
from convgrad.geometry.options import Ints, Modes, Options, Padding, Shape, parse_algorithm
from convgrad.geometry.shapes import describe, describe_transposed
from convgrad.geometry.window import MODES, Window

__all__ = [
    "GRADIENT_NAMES",
    "MODES",
    "Array",
    "Axes",
    "Convolution",
    "Epilogue",
    "Gradients",
    "Ints",
    "Kind",
    "Modes",
    "Op",
    "Options",
    "Padding",
    "Shape",
    "Window",
    "as_array",
    "check_out",
    "describe",
    "describe_transposed",
    "parse_algorithm",
    "parse_wrt",
    "result_type",
]
