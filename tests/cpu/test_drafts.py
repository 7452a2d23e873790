"""Programs that one process keeps for the next."""

import marshal
import platform
import zlib

import numpy as np
import pytest
from faults.programs import linux_only, run

from convgrad.cpu.runtime import drafts

# Each algorithm, and the programs that take over from one.
CALLS = """
    import ctypes, hashlib
    from convgrad.cpu.runtime import drafts
    from convgrad.cpu.runtime.program import Program

    written, finish = [], Program.finish
    Program.finish = lambda program: written.append(1) or finish(program)
    drafts.EDITION += os.environ.get("UPGRADE", "")
    if mode := os.environ.get("ROUNDING"):
        ctypes.CDLL("libm.so.6").fesetround(int(mode))
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    x, weight = (rng.standard_normal(s, "f4") for s in ((2, 16, 20, 20), (16, 16, 3, 3)))
    image, star = rng.standard_normal((1, 1, 300, 300), "f4"), np.eye(15, dtype="f4")[None, None]
    calls = [
        lambda: cg.conv(x, weight, padding=1, algorithm="direct"),
        lambda: cg.conv(x[:1, :, 3:], weight, padding=1, algorithm="direct"),
        lambda: cg.conv(x, weight, algorithm="winograd"),
        lambda: cg.conv(x.round(), weight.round(), algorithm="winograd"),
        lambda: cg.conv(x, weight, algorithm="fft"),
        lambda: cg.conv(x + 1j * x[::-1], weight * 1j, algorithm="direct"),
        lambda: cg.conv_grad_weight(x, x, weight.shape, padding=1, algorithm="direct"),
        lambda: cg.conv_grad_bias(x),
        lambda: cg.conv(image, star),
    ]
    for number in sys.argv[1:]:
        digest.update(calls[int(number)]().tobytes())
    print(digest.hexdigest(), len(written))
"""


def contents(folder):
    return {f.name: marshal.loads(zlib.decompress(f.read_bytes()[32:])) for f in folder.iterdir()}


@pytest.fixture
def process(tmp_path):
    def start(*calls, **variables):
        bits, written = run(tmp_path, CALLS, *calls, CONVGRAD_CACHE_DIR=str(tmp_path), **variables)
        return bits, int(written)

    return start


def test_a_later_process_writes_no_program_and_none_holds_an_address(process, tmp_path):
    bits, written = process(*range(9))
    assert written >= 8
    assert process(*range(9)) == (bits, 0)
    assert process(1)[1] == 0  # other sizes than those that it was written for
    first = (tmp_path / "programs").rename(tmp_path / "first")
    assert process(*range(9), PYTHONHASHSEED="5", PYTHONMALLOC="malloc") == (bits, written)
    assert contents(tmp_path / "programs") == contents(first)


def test_a_program_is_written_again_after_damage_a_lost_kernel_or_an_upgrade(process, tmp_path):
    expected = process(0)
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert process(0) == expected
    next(tmp_path.glob("tile_*")).unlink()
    assert process(0) == expected
    assert process(0, UPGRADE="newer") == expected


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the mode's number is that of x86")
def test_a_process_that_rounds_upwards_keeps_no_program(process, tmp_path):
    process(0, ROUNDING=str(0x800))
    assert not (tmp_path / "programs").exists()


def test_each_type_and_byte_order_has_its_own_name(monkeypatch):
    monkeypatch.setattr(drafts, "EDITION", "any")
    kinds = map(np.dtype, ("f2", "f4", "i2", "u2", pytest.importorskip("ml_dtypes").bfloat16))
    dtypes = [kind.newbyteorder(order) for kind in kinds for order in "<>"]
    assert len({drafts.name_for([(dtype,)]) for dtype in dtypes}) == len(dtypes)
    with pytest.raises(TypeError, match="cannot be part"):
        drafts.name_for(object())


def test_source_that_changed_after_the_import_has_no_edition(monkeypatch):
    monkeypatch.setattr(drafts, "IMPORTED_AT", float("inf"))
    assert drafts._edition()
    monkeypatch.setattr(drafts, "IMPORTED_AT", 0)
    assert not drafts._edition()
