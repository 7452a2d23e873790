"""`Op`: one call with every option resolved. It is all that a back end is told."""

from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from convgrad.geometry.convolution import Convolution

Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Kind(Enum):
    """What is computed: the public function's name, its operands, and its results.

    A *role* says which array of the geometry something is shaped like. `x:output` is an operand
    that errors call `x`, with the shape of the output.
    """

    CONV = "conv", "x:input weight:weight bias:bias", "output"
    TRANSPOSE = "conv_transpose", "x:output weight:weight bias:bias", "input"
    GRAD_INPUT = "conv_grad_input", "grad:output weight:weight", "input"
    GRAD_WEIGHT = "conv_grad_weight", "grad:output x:input", "weight"
    GRAD_WEIGHT_EACH = "conv_grad_weight", "grad:output x:input", "weights"
    NORMS = "conv_grad_weight_norms", "grad:output x:input", "norms"
    GRAD_BIAS = "conv_grad_bias", "grad:output", "bias"
    GRADIENTS = "conv_backward", "grad:output x:input weight:weight", "input weight bias"

    EXTREME = "max_pool", "x:input", "output"
    EXTREME_GRAD = "max_pool_grad", "grad:output x:input indices:output", "input"
    AVERAGE = "avg_pool", "x:input", "output"
    AVERAGE_GRAD = "avg_pool_grad", "grad:output", "input"
    IM2COL = "im2col", "x:input", "columns"
    COL2IM = "col2im", "columns:columns", "input"
    # The derivatives of max and min pooling. An index is a position in the input's flattened
    # spatial axes, or -1 for none: that gathers a zero, and scatters nothing.
    GATHER = "gather", "x:input indices:output", "output"
    SCATTER = "scatter", "values:output indices:output", "input"

    # These gather their cells from places that another operand names.
    POINTS = "points.conv", "features:input weight:weight bias:bias pairs:table", "output"
    POINTS_WEIGHT = "points.conv_grad_weight", "grad:output features:input pairs:table", "weight"
    POINTS_GRADIENTS = (
        "points.conv_backward",
        "grad:output features:input weight:weight pairs:table",
        "input weight",
    )
    DEFORM = "deform_conv", "x:input offset:offset mask:mask weight:weight bias:bias", "output"
    DEFORM_GRADIENTS = (
        "deform_conv_backward",
        "grad:output x:input offset:offset mask:mask weight:weight",
        "input offset mask weight",
    )

    def __init__(self, function: str, operands: str, results: str) -> None:
        self.function = function
        self.pools = "conv" not in function
        self.gathers = function.startswith(("points", "deform"))
        self.operands = tuple(operand.split(":")[0] for operand in operands.split())
        self.roles = tuple(operand.split(":")[1] for operand in operands.split())
        self.results = tuple(results.split())

    __hash__ = object.__hash__  # Enum's own is written in Python, and every call needs it.


class Epilogue(NamedTuple):
    """`activation(scale * sum + bias + residual)`, cast to the result's type.

    `scale` has a value for each channel, like the bias, and `residual` has the result's shape.
    They are further operands after the bias, present only when set. So are the `moments`, which
    are written: each channel's sum of results, and of their squares.
    """

    bias: bool = False
    scale: bool = False
    residual: bool = False
    activation: str = ""
    moments: bool = False


@dataclass(frozen=True)
class Op:
    """A computation on arrays of known shapes. Their types and strides are the back end's affair.

    An absent bias or mask, absent indices and an unwanted gradient keep their places, as None.
    """

    kind: Kind
    geometry: Any
    """A `Convolution`, `Pooling`, `PointConvolution` or `Deformable`. `GRAD_BIAS` reads only its
    output's shape and axes."""
    algorithm: str = "auto"
    wrt: frozenset[str] = frozenset()
    """Which results to compute, for a kind that has several gradients."""
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    largest: bool = True
    """Whether `EXTREME` and `EXTREME_GRAD` are about the maximum or the minimum."""
    indices: bool = False
    """Whether `EXTREME` has the winners' indices as a second result."""
    count_padding: bool = False
    shapes: Shapes = field(init=False, compare=False, repr=False)
    """The shape of each result."""
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        shapes: Shapes = tuple(map(self.shape_of, self.kind.results * (1 + self.indices)))
        if len(self.kind.results) > 1:
            pairs = zip(self.kind.results, shapes, strict=True)
            shapes = tuple([shape if role in self.wrt else None for role, shape in pairs])
        flags = self.algorithm, self.epilogue, self.largest, self.count_padding, shapes
        object.__setattr__(self, "shapes", shapes)
        object.__setattr__(self, "_hash", hash((self.kind, self.geometry, *flags)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash differs between processes, so it must not travel.
        return Op, tuple(getattr(self, f.name) for f in fields(self) if f.init)

    @property
    def name(self) -> str:
        """The public function's name."""
        return self.kind.function if self.largest else self.kind.function.replace("max", "min")

    def shape_of(self, role: str) -> tuple[int, ...]:
        """Return the shape, in its declared layout, of the array with this role."""
        conv: Convolution = self.geometry
        if role == "bias":
            return (conv.in_channels if self.kind is Kind.TRANSPOSE else conv.out_channels,)
        if role == "moments":
            return (2, conv.out_channels)
        if role in ("weights", "norms"):  # one for each example
            return (conv.batch, *(conv.weight_shape if role == "weights" else ()))
        shape: tuple[int, ...] = getattr(conv, role + "_shape")
        return shape

    def but(self, **changes: Any) -> "Op":
        """Return the op with some fields changed."""
        return replace(self, **changes)
