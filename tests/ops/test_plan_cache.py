import weakref
from types import SimpleNamespace

import pytest

from convgrad.cache import Cache


def filled(sizes, **limits):
    cache = Cache(**limits)
    for key, size in enumerate(sizes):
        cache.add(key, SimpleNamespace(nbytes=size))
    return [key for key in range(len(sizes)) if cache.get(key)]


def test_the_count_is_bounded():
    assert filled([1] * 5, max_entries=2, max_bytes=100) == [3, 4]


def test_the_size_is_bounded():
    assert filled([40, 40, 10, 40], max_entries=10, max_bytes=100) == [1, 2, 3]


def test_an_oversized_entry_evicts_nothing():
    assert filled([40, 101], max_entries=10, max_bytes=100) == [0]


def test_a_cache_is_freed():
    cache = weakref.ref(Cache(max_entries=1, max_bytes=1))
    assert cache() is None


def test_the_bound_holds_after_a_change_that_was_cut_short():
    class Interrupting:
        reads = 0

        @property
        def nbytes(self):
            self.reads += 1
            if self.reads == 2:  # stored, and not yet counted
                raise KeyboardInterrupt
            return 60

    cache = Cache(max_entries=10, max_bytes=100)
    with pytest.raises(KeyboardInterrupt):
        cache.add(0, Interrupting())
    cache.add(1, SimpleNamespace(nbytes=60))
    assert len(cache) == 1 and cache.get(1)
