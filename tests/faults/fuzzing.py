"""What the fuzz tests share. For a long run, set CONVGRAD_FUZZ to a multiple of the usual cases."""

import os
import random
from collections import Counter

SCALE = int(os.environ.get("CONVGRAD_FUZZ", "1"))


def fuzz(check, cases):
    """Call `check(rng)` for each seed. It returns whether its input was accepted."""
    outcomes = Counter()
    for seed in range(cases * SCALE):
        try:
            outcomes[check(random.Random(seed))] += 1
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert min(outcomes[True], outcomes[False]) >= outcomes.total() // 50, outcomes


def attempt(function, *arguments, errors=ValueError, **options):
    """The result, or None if the input was refused with a message."""
    try:
        return function(*arguments, **options)
    except errors as error:
        assert str(error)
        return None


def damage(rng, data, words=()):
    """`data` after a few cuts, repeats, changed bytes and inserted `words`."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        start = rng.randint(0, len(data))
        span = slice(start, start + rng.choice((0, 1, 1, 2, 8)))
        match rng.randrange(8):
            case 0:
                del data[start:]
            case 1:
                del data[span]
            case 2:
                data[span] *= 2
            case 3:
                data[span] = rng.randbytes(len(data[span]))
            case 4:
                data[span] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[span])
            case _:
                data[span] = rng.choice([b"\0", b"\xff", *words])
    return bytes(data)
