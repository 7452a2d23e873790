from types import SimpleNamespace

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
