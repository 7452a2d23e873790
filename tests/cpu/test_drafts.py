"""Programs that one process keeps for the next."""

import marshal
import zlib

import pytest
from faults.programs import run

# Each algorithm, and the programs that take over from one.
CALLS = """
    import hashlib
    from convgrad.cpu.runtime import drafts
    from convgrad.cpu.runtime.program import Program

    written, finish = [], Program.finish
    Program.finish = lambda program: written.append(1) or finish(program)
    drafts.EDITION += os.environ.get("UPGRADE", "")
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
        lambda: cg.conv(image, star, algorithm="direct"),
    ]
    for call in calls[: int(sys.argv[1])]:
        digest.update(call().tobytes())
    print(digest.hexdigest(), len(written))
"""


def contents(folder):
    return {f.name: marshal.loads(zlib.decompress(f.read_bytes()[32:])) for f in folder.iterdir()}


@pytest.fixture
def process(tmp_path):
    def start(count, **variables):
        bits, written = run(tmp_path, CALLS, count, CONVGRAD_CACHE_DIR=str(tmp_path), **variables)
        return bits, int(written)

    return start


def test_a_later_process_writes_no_program_and_none_holds_an_address(process, tmp_path):
    bits, written = process(9)
    assert written >= 8
    assert process(9) == (bits, 0)
    first = (tmp_path / "programs").rename(tmp_path / "first")
    assert process(9, PYTHONHASHSEED="5", PYTHONMALLOC="malloc") == (bits, written)
    assert contents(tmp_path / "programs") == contents(first)


def test_a_program_is_written_again_after_damage_a_lost_kernel_or_an_upgrade(process, tmp_path):
    expected = process(1)
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert process(1) == expected
    next(tmp_path.glob("tile_*")).unlink()
    assert process(1) == expected
    assert process(1, UPGRADE="newer") == expected
