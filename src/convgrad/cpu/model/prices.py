"""What each thing in a bill costs on each instruction set, in cycles of one core.

`tools/fit_costs.py` fits them. They are never timed while planning, so a plan never varies.
"""

# (AVX2, AVX-512). Narrower vectors take the prices of AVX2.
_PRICES: dict[str, tuple[float, float]] = {
    "step": (38, 57.4),  # of a script
    # A cycle of the tile at its best, by what its lanes hold; "summed" is in a weight gradient.
    "channels": (1.08, 1.22),
    "channels summed": (1.27, 1.4),
    "groups": (0.93, 1.08),
    "groups summed": (1.18, 1.45),
    "width": (1.21, 1.32),
    "width summed": (1.38, 1.79),
    "groups slid": (0.97, 1),
    "width slid": (1.45, 1.09),
    "groups slid summed": (1.05, 1.21),
    "width slid summed": (1.4, 1.93),
    "points": (0.99, 1.31),
    "points summed": (1.05, 1.12),
    "reload": (0.27, 0.124),  # added to such a cycle if its cells have left the nearest cache
    "sum": (1.3, 2.09),  # a vector added to running sums
    "spread vector": (1.7, 1.04),  # or a part of one, added to a target's cells
    # Without the padding: a region in which the same taps meet the source, a cycle of the tile
    # and a cell. A depthwise layer has products, results, sums and vectors from main memory.
    "region": (285, 285),
    "clipped": (1.25, 1.4),
    "clipped cell": (12, 12),
    "lanewise": (1.25, 1.35),
    "lanewise result": (1.5, 1.5),
    "lanewise sum": (3, 3),
    "lanewise memory": (2.5, 2.5),
    # Bytes of weights, running sums and transformed tiles from beyond the core's cache.
    "far weight": (0.03, 0.0239),
    "far sum": (0.13, 0.13),
    "far point sum": (0.06, 0.0659),
    "far tile": (0.06, 0.0513),
    "shared tile": (0.08, 0.0532),
    "memory weight": (0.15, 0.164),  # added if they come from main memory
    # A cycle of Winograd's transforms at their best.
    "transform": (0.84, 1.42),
    "weight transform": (2, 1.46),
    # The guard: looking at a tile's vector, and seeking a result's witnesses.
    "guarded vector": (25, 9.87),
    "suspect": (150, 50.4),
    # The FFT, on vectors of complex numbers, and the bytes that each needs from beyond the core.
    "butterfly": (5.5, 9.07),
    "spectrum product": (3.5, 3.1),
    "far transform": (0.2, 0.189),
    "far spectrum": (0.07, 0.0456),
    # A weight packed, a gradient's element unpacked, one whose lanes are added up first, and a
    # tap that is compared with its factors.
    "weight": (0.8, 2.27),
    "weight sum": (1.1, 2.29),
    "lane sum": (8.5, 8.34),
    "factored tap": (15, 15),
    # Moves between an array and scratch: a call of `copy`, its inner loop, and what that moves.
    "block": (75, 76),
    "row": (3.9, 3.28),
    "copied byte": (0.077, 0.049),
    "transposed byte": (0.11, 0.0999),
    "halved byte": (0.14, 0.114),
    "element": (1.4, 0.885),
    # An array's bytes passed over, those from main memory, and each unbroken run of the latter.
    "byte": (0.024, 0.0296),
    "memory byte": (0.18, 0.145),
    "memory run": (17, 12.9),
    "memory run in place": (21, 4.43),
    # Pooling: one element of a window, and one that is found by its index.
    "window tap": (0.7, 0.7),
    "lookup": (2.8, 2.8),
    "folded byte": (0.5, 0.3),  # of the scratch in which wide windows are joined
    # A sparse operand's entry: sorted, read back, and written into a dense tile.
    "sorted entry": (14, 14),
    "entry": (20, 20),
    "written entry": (6, 6),
    # Each tap that an entry meets, and there a vector of adjacent channels or a single channel.
    "entry tap": (3, 3),
    "entry vector": (1.6, 1.6),
    "entry scalar": (6, 6),
    # Around those: a weight moved to or from a table, and the dense side's bytes.
    "table weight": (1.5, 1.5),
    "band byte": (0.225, 0.225),
    "cleared byte": (0.06, 0.129),
    "sparse call": (400_000, 400_000),  # the Python that a dense tile does without
}


def prices_for(isa: str) -> dict[str, float]:
    return {thing: float(prices[isa == "AVX-512"]) for thing, prices in _PRICES.items()}
