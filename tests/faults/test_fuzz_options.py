"""Any layout and padding gives what a plain reading of it gives, or a ValueError or TypeError."""

from collections import UserString

import numpy as np
from faults.fuzzing import attempt, fuzz
from numpy.lib.stride_tricks import sliding_window_view

import convgrad as cg

REFUSALS = (ValueError, TypeError)
X = np.arange(2.0 * 2 * 4 * 5).reshape(2, 2, 4, 5) % 11
WEIGHT = np.arange(3.0 * 2 * 2 * 3).reshape(3, 2, 2, 3) % 5 - 2
MODES = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}

ENDLESS = []
ENDLESS.append(ENDLESS)
JUNK = [
    *(None, True, np.True_, 1.0, float("nan"), 1j, np.float32(1), np.array(1.0), object(), ...),
    *("", "1", "same ", "\0", "\ud800", b"\1\1", bytearray(2), UserString("same"), np.array("a")),
    *(2**49, -(2**63), 10**400, np.uint64(2**64 - 1), {}, {1, 2}, {0: 1, 1: 1}, [], slice(1)),
    *(range(2**40), range(10**30), np.broadcast_to(1, 2**40), np.broadcast_to(1, (2, 2**40))),
    *(ENDLESS, iter([1, 1]), memoryview(np.ones((2, 2))), np.ones((2, 2, 2), int), np.ones(2)),
    np.ones((1, 2), int).view(np.matrix),
]


def correlate(padded):
    windows = sliding_window_view(padded, WEIGHT.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, WEIGHT)


def spelled_layout(rng, letters):
    """The order of the axes, the text that is passed, and whether that names the order."""
    order = "".join(rng.sample(letters, len(letters)))
    text = "".join(rng.choice((letter, letter.lower())) for letter in order)
    if rng.random() < 0.7:
        return order, rng.choice((str, np.str_))(text), True
    at = rng.randrange(len(text))
    others = [c for c in "NCOITDHWX ,\0\u00df\u0131\ud800" if c != order[at]]
    wrong = [text[:at] + rng.choice(["", text[at] * 2, *others]) + text[at + 1 :], list(text)]
    return order, rng.choice(wrong * 20 + JUNK[1:]), False


def test_layouts():
    expected = correlate(X)

    def check(rng):
        data, layout, data_valid = spelled_layout(rng, "NCHW")
        taps, weight_layout, taps_valid = spelled_layout(rng, "OIHW")
        x, weight = np.einsum(f"NCHW->{data}", X), np.einsum(f"OIHW->{taps}", WEIGHT)
        options = {"layout": layout, "weight_layout": weight_layout}
        y = attempt(cg.conv, x, weight, errors=REFUSALS, **options)
        assert (y is not None) == (data_valid and taps_valid)
        assert y is None or np.array_equal(np.einsum(f"{data}->NCHW", y), expected)
        return y is not None

    fuzz(check, 300)


def spelled_padding(rng, taps):
    """One axis's padding as it is passed, and as (before, after) or None if it has no meaning."""
    reach, number = taps - 1, rng.choice((int, np.int8, np.array))
    before, after = rng.randint(-3, 7), rng.randint(-3, 7)
    names = {
        "valid": (0, 0),
        "SAME": (reach // 2, reach - reach // 2),
        "same_lower": (reach - reach // 2, reach // 2),
        "Full": (reach, reach),
        "causal": (reach, 0),
    }
    pair = rng.choice((tuple, list, np.array))([number(before), number(after)])
    return rng.choice(
        [
            *[(number(before), (before, before)), (pair, (before, after))] * 3,
            *rng.sample(list(names.items()), 2),
            ((before, rng.choice(JUNK)), None),
            ((before,) * rng.choice((0, 1, 3)), None),
        ]
    )


def test_paddings():
    def check(rng):
        padding, pairs = zip(*(spelled_padding(rng, n) for n in WEIGHT.shape[2:]), strict=True)
        mode, expected = rng.choice(list(MODES)), None
        if None not in pairs:
            padded = np.pad(X, [(0, 0), (0, 0), *np.maximum(pairs, 0)], MODES[mode])
            kept = [slice(max(-before, 0), after if after < 0 else None) for before, after in pairs]
            expected = attempt(correlate, padded[:, :, *kept])
        y = attempt(cg.conv, X, WEIGHT, padding=padding, padding_mode=mode, errors=REFUSALS)
        assert (y is None) == (expected is None)
        assert y is None or np.array_equal(y, expected)
        return y is not None

    fuzz(check, 300)


def test_junk_in_any_option_is_refused_by_name():
    shared = ["stride", "padding", "dilation", "layout"]
    own = ["input_dilation", "padding_mode", "groups", "weight_layout", "algorithm"]
    calls = [
        (cg.conv, {"x": X, "weight": WEIGHT}, shared + own),
        (cg.conv_transpose, {"x": X, "weight": WEIGHT[:2]}, ["output_padding", "output_size"]),
        (cg.conv_grad_input, {"grad": X, "weight": WEIGHT}, ["input_shape"]),
        (cg.max_pool, {"x": X, "window": 2}, [*shared, "window"]),
    ]
    unnamed = []
    for function, arguments, names in calls:
        for name in names:
            for index, junk in enumerate(JUNK[1:], 1):
                try:
                    function(**arguments | {name: junk})
                except REFUSALS as error:
                    if name.removesuffix("_shape") in str(error):
                        continue
                unnamed.append((function.__name__, name, index))
    assert not unnamed
