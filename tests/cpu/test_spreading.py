"""Passes that multiply no padding: kernels that span an axis, and taps taken as channels."""

import numpy as np
import pytest
from cpu.tester import TINY_CACHES, check, definition, layer, machine_with, planning_for
from cpu.trials import run_trial

import convgrad as cg
from convgrad.cpu.conv import planner, spreading
from convgrad.cpu.conv.report import report
from convgrad.geometry import Kind, Op
from convgrad.jit.threads import borrowing
from convgrad.jit.topology import Caches

FEW_OUTPUTS = {
    "text": ((5, 1, 20, 150), (30, 1, 3, 150), {}),
    "nearly spanning": ((5, 1, 20, 153), (30, 1, 3, 150), {}),
    "whole image": ((3, 4, 30, 30), (16, 4, 30, 30), {}),
    "two by two": ((16, 16, 12, 12), (32, 16, 11, 11), {}),
    "grouped": ((8, 8, 40, 33), (16, 1, 40, 1), {"groups": 8}),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", FEW_OUTPUTS)
def test_few_outputs_take_about_the_work_of_the_forward_pass(name, last):
    case = layer(*FEW_OUTPUTS[name], last)
    forward, back = (
        report(Op(kind, case.conv, "direct"), np.dtype("f4"))
        for kind in (Kind.CONV, Kind.GRAD_INPUT)
    )
    assert back.cycles < 6 * forward.cycles
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "direct", "float32", threads=[7])


@pytest.fixture
def always(monkeypatch):
    """Makes "dense" spread wherever it can."""

    def offers(work):
        free = [offer._replace(bill={"step": 1}) for offer in spreading.offers(work)]
        return usual if isinstance(usual := dense.offers(work), str) else free + usual

    dense, *others = planner.ALGORITHMS
    monkeypatch.setattr(planner, "ALGORITHMS", [dense._replace(offers=offers), *others])


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_layers_inside_fences(first):
    for seed in range(first, first + 20):
        run_trial("dense", seed, announce=len)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("padding", [-3, 0, 2, 11])
@pytest.mark.parametrize("stride", [1, 3])
def test_an_example_in_several_boxes(stride, padding):
    options = {"stride": stride, "padding": padding, "dilation": (2, 1)}
    case = layer((2, 3, 700, 40), (20, 3, 4, 5), options)
    arrays = case.arrays("float64")
    assert check(case, arrays, definition(case, arrays), "dense", "float64", threads=[7])
    plan = cg.explain(case.input_shape, case.weight_shape, algorithm="dense", **options)
    assert "multiply and spread" in plan.grad_input.program


@pytest.mark.usefixtures("always")
def test_a_nan_reaches_only_the_cells_that_it_is_spread_to():
    x, weight = np.ones((1, 9, 20, 20), "float32"), np.ones((9, 1, 3, 3), "float32")
    x[0, 4, 7, 7] = np.nan
    with planning_for(machine_with(caches=TINY_CACHES)):
        y = cg.conv_transpose(x, weight, np.ones(1), stride=2, algorithm="dense")
    assert np.isnan(y).sum() == 9
    assert np.isnan(y[0, 0, 14:17, 14:17]).all()


DEAD_TAPS = {
    "one cell": ((1, 90, 1, 1), (70, 90, 5, 5), {"padding": 2}),
    "wide dilation": ((2, 6, 9, 20), (8, 3, 3, 3), {"padding": 12, "dilation": 12, "groups": 2}),
    "strided": ((1, 40, 13, 2), (300, 40, 3, 7), {"padding": (1, 3), "stride": 2}),
    "lopsided": ((3, 5, 4), (7, 5, 21), {"padding": [(19, 1)], "input_dilation": 2}),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", DEAD_TAPS)
def test_taps_that_meet_only_padding_are_left_out(name, last):
    case = layer(*DEAD_TAPS[name], last)
    plain, copied = (
        cg.explain(case.input_shape, case.weight_shape, algorithm="dense", **case.options | extra)
        for extra in ({}, {"padding_mode": "replicate", "input_dilation": 1})
    )
    assert plain.forward.scratch_bytes < copied.forward.scratch_bytes
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "auto", "float32", threads=[7])


@pytest.mark.parametrize("last", [False, True])
def test_a_weight_that_is_used_once_is_packed_as_it_goes(last):
    case = layer((1, 2 * 150, 3, 3), (2 * 131, 150, 2, 2), {"groups": 2}, last)
    with borrowing(1):
        plan = cg.explain(case.input_shape, case.weight_shape, algorithm="dense", **case.options)
    assert "pack the weight" not in plan.forward.program + plan.grad_input.program
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "dense", "float32", threads=[1, 64])


def test_signals_shorter_than_the_kernel_share_a_few_forms_of_the_weight():
    weight = np.ones((4, 4, 201), "float32")
    prepared = cg.prepare(weight, padding="same", algorithm="dense")
    for length in range(1, 101):
        assert (prepared(np.ones((1, 4, length), "float32")) == 4 * length).all()
    assert len(prepared._packed.forms) <= 6


def test_several_boxes_share_the_panels_that_their_chunk_packs():
    case = layer((2, 340, 13, 15), (200, 340, 1, 1), {}, last=True)
    with planning_for(machine_with(caches=Caches())), borrowing(1):
        plan = cg.explain(case.input_shape, case.weight_shape, algorithm="dense", **case.options)
    assert "pack the weight" not in plan.forward.program
    assert " 1 boxes" not in plan.forward.program
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "dense", "float32", threads=[1, 64])


def test_a_large_weight_that_meets_only_inserted_zeros():
    x, weight = np.ones((1, 512, 8), "float32"), np.ones((256, 512, 1), "float32")
    assert not cg.conv(x, weight, stride=2, input_dilation=2, padding=1).any()


def test_folded_padding_has_the_same_bits_however_the_groups_are_dealt():
    options = {"stride": 2, "padding": [(2, 0)] * 2, "groups": 2, "padding_mode": "replicate"}
    case = layer((3, 214, 8, 2), (188, 107, 2, 2), options, last=True)
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "dense", "float32", threads=[1, 2, 7])
