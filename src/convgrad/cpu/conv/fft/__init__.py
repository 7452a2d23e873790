"""Overlap-save convolution through fast Fourier transforms, for long and large kernels.

A box of any rank is laid out flat, row after row, and takes one transform of one dimension: a tap
is then a fixed distance, and the results that are kept are those whose windows stay in the box.
"""

from functools import partial

from convgrad.cpu.conv.fft import scheme, script, slices
from convgrad.cpu.parts.problem import Offer, Work


def offers(work: Work) -> list[Offer] | str:
    found = scheme.schemes(work)
    if isinstance(found, str):
        return found
    found += slices.schemes(work)
    return [Offer(str(each), each.bill, partial(script.write, each)) for each in found]
