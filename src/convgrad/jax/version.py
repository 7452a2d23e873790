"""The check on JAX's version, which runs before anything touches its extension interfaces."""

SUPPORTED = "0.10"
_REMEDY = "run: pip install 'convgrad[jax]'"


def require_jax() -> None:
    """Raise ImportError unless a supported JAX is installed."""
    try:
        import jax
    except ImportError as error:
        raise ImportError(f"convgrad.jax needs JAX; {_REMEDY}") from error
    if not jax.__version__.startswith(f"{SUPPORTED}."):
        raise ImportError(
            f"convgrad supports JAX {SUPPORTED}.x, but {jax.__version__} is installed, and the "
            f"interfaces for extending JAX change between releases; {_REMEDY}"
        )
