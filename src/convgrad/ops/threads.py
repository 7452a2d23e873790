"""The thread controls."""


def set_num_threads(n: int) -> None:
    """Use at most `n` threads, the caller's included. Results do not depend on `n`.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)
    """
    from convgrad import jit

    jit.set_num_threads(n)


def get_num_threads() -> int:
    """Return the largest number of threads that a call may use.

    >>> get_num_threads() >= 1
    True
    """
    from convgrad import jit

    return jit.get_num_threads()
