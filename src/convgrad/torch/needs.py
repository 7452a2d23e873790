"""The private and recent parts of PyTorch that the adapter leans on, and the probe for them."""

import functools
import operator
import warnings

import torch

# Where a line has several names, any one will do.
_ADDRESS = "Tensor.const_data_ptr _C._data_address"
NEEDS = {
    "enable()": (
        _ADDRESS,
        "library.get_kernel",
        "library.Library._destroy",
        "_C._SafeKernelFunction.call_boxed",
        "_C._conv_determine_backend_memory_format",
        "_C._get_mkldnn_enabled",
        "_C._is_tracing",
        "_C._select_conv_backend",
    ),
    "compiler": (
        _ADDRESS,
        "Tensor._is_zerotensor",
        "Tensor._version",
        "UntypedStorage._cdata",
        "autograd.forward_ad._current_level",
        "_C._are_functorch_transforms_active",
        "_C._functorch.is_legacy_batchedtensor",
        "_C._functorch.unwrap_if_dead",
        "_C._is_tracing",
        "_C._len_torch_dispatch_stack",
    ),
    "functions": (
        _ADDRESS,
        "Tensor._is_zerotensor",
        "Tensor._python_dispatch",
        "autograd.forward_ad._current_level",
        "autograd.forward_ad._set_fwd_grad_enabled",
        "_add_batch_dim",
        "_remove_batch_dim",
        "_C._TorchDispatchModeKey.FAKE",
        "_C._TorchDispatchModeKey.PROXY",
        "_C._are_functorch_transforms_active",
        "_C._functorch.is_legacy_batchedtensor",
        "_C._functorch.unwrap_if_dead",
        "_C._get_dispatch_mode",
        "_C._is_tracing",
        "_C._vmapmode_decrement_nesting",
        "_C._vmapmode_increment_nesting",
    ),
}


def _exists(name: str) -> bool:
    try:
        operator.attrgetter(name)(torch)
    except AttributeError:
        return False
    return True


@functools.cache
def are_met(part: str) -> bool:
    """Tell whether PyTorch has all that a part of the adapter needs, and warn once if not."""
    missing = [names[0] for names in map(str.split, NEEDS[part]) if not any(map(_exists, names))]
    if missing:
        warnings.warn(
            f"PyTorch {torch.__version__} lacks torch.{', torch.'.join(missing)}, so convgrad's "
            f"{part} will use PyTorch's own kernels. Upgrade whichever of the two is older.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not missing
