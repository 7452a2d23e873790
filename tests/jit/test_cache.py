"""The disk cache saves a compilation, and whatever is wrong with it costs no more than one."""

import ctypes
import errno
import itertools
import os
from pathlib import Path

import llvmlite
import pytest
from faults.programs import run

from convgrad.jit import cache, cache_dir, compiler, host, kernel, target
from convgrad.jit.control import finish

_numbers = itertools.count(1000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVGRAD_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def number():
    return next(_numbers)


@pytest.fixture
def compilations(monkeypatch):
    sources, optimised = [], compiler._optimised

    def spy(source, machine):
        sources.append(source)
        return optimised(source, machine)

    monkeypatch.setattr(compiler, "_optimised", spy)
    return sources


def load_and_run(number):
    """Run a kernel that returns `number`, remembering nothing, as a new process would."""

    @kernel
    def constant():
        finish(number)

    return ctypes.CFUNCTYPE(ctypes.c_int64)(constant.address())()


def test_the_folder_comes_from_the_environment(folder, monkeypatch):
    assert cache_dir() == folder
    monkeypatch.delenv("CONVGRAD_CACHE_DIR")
    assert "convgrad" in cache_dir().parts


def test_a_kernel_is_compiled_once(number, folder, compilations):
    assert load_and_run(number) == load_and_run(number) == number
    assert len(compilations) == 1
    assert [entry.suffix for entry in folder.iterdir()] == [".kernel"]


def test_source_processor_and_compiler_are_all_in_the_key(number, compilations, monkeypatch):
    load_and_run(number)
    assert load_and_run(-number) == -number
    monkeypatch.setattr(target, "_host", host()._replace(isa="another"))
    load_and_run(number)
    monkeypatch.setattr(compiler, "llvm_version", lambda: "0.0.0")
    load_and_run(number)
    monkeypatch.setattr(llvmlite, "__version__", "0.0.0")
    load_and_run(number)
    assert len(compilations) == 5


def test_whatever_a_generator_reads_is_in_the_key(number):
    """As the size of an object's header is, which free-threaded Python doubles."""
    for header in (number, 2 * number):
        module = {"__name__": "convgrad.jit.pool", "finish": finish, "HEADER": header}
        exec("def offset(): finish(HEADER)", module)
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(kernel(module["offset"]).address())() == header


@pytest.mark.parametrize(
    "damage",
    [lambda e: b"", lambda e: e[: len(e) // 2], lambda e: e[:99] + bytes([e[99] ^ 1]) + e[100:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_replaced(damage, number, folder, compilations):
    load_and_run(number)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_and_run(number) == load_and_run(number) == number
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_not_trusted(folder):
    cache.write("one", b"code")
    assert cache.read("one") == b"code"
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert cache.read("two") is None


def test_a_file_in_place_of_the_folder(number, folder):
    folder.write_text("mine")
    assert load_and_run(number) == number
    assert folder.read_text() == "mine"


def test_a_read_only_folder_is_still_read(number, folder, compilations, monkeypatch):
    def refuse(path, *_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    load_and_run(number)
    for name in ("mkdir", "write_bytes", "unlink"):
        monkeypatch.setattr(Path, name, refuse)
    assert (load_and_run(number), load_and_run(-number)) == (number, -number)
    assert len(compilations) == 2
    assert len(list(folder.iterdir())) == 1


def test_an_interrupted_write_leaves_nothing_behind(folder, monkeypatch):
    def interrupt(path, target):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.write("key", b"code")
    assert not list(folder.iterdir())


def test_a_user_without_a_home_folder(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVGRAD_CACHE_DIR", "~no-such-user-of-convgrad/kernels")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert load_and_run(number) == number


def test_a_failed_write_leaves_nothing_behind(folder):
    (folder / "key.kernel").mkdir(parents=True)
    cache.write("key", b"code")
    assert cache.read("key") is None
    assert [entry.name for entry in folder.iterdir()] == ["key.kernel"]


def test_the_oldest_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(5000))
    (folder / "killed.draft").write_bytes(bytes(1000))
    os.utime(folder / "killed.draft", (0, 0))
    for age in range(5):
        cache.write(str(age), bytes(1000))
        os.utime(folder / f"{age}.kernel", (age, age))
    assert sorted(entry.name for entry in folder.iterdir()) == ["3.kernel", "4.kernel", "notes.txt"]


def test_a_later_process_compiles_nothing(tmp_path, folder):
    source = """
        x, weight = ones(2, 16, 12, 12), ones(16, 16, 3, 3)
        cg.conv_backward(cg.conv(x, weight), x, weight), cg.max_pool(x, 2)
        print(*sorted(os.listdir(os.environ["CONVGRAD_CACHE_DIR"])))
    """
    first, second = (run(tmp_path, source, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second != []
