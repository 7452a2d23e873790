"""The rules of the race and the check of results, without a clock."""

import math
import time
from contextlib import closing

import numpy as np
import pytest

from convgrad.bench.operands import relative_error
from convgrad.bench.remote import PeerProcess
from convgrad.bench.timing import Contestant, NoResultError, Pace, race


class Scripted(Contestant):
    def __init__(self, name, seconds, log):
        super().__init__(name, "first")
        self.library, self.script, self.log = name, seconds, log

    def turn(self, seconds, best_peer):
        self.log.append(self.library)
        if self.script is None:
            raise NoResultError("cut off")
        return self.script


def test_turns_alternate_and_hopeless_peers_drop_out():
    log = []
    ours = Scripted("ours", 0.01, log)
    peers = [Scripted(*each, log) for each in (("slow", 0.004), ("fast", 0.001), ("stuck", None))]
    race([ours], peers, Pace(rounds=3, pause=0))
    assert log == ["slow", "fast", "stuck", "ours", "fast", "ours", "fast", "ours"]
    assert [peer.seconds for peer in peers] == [0.004, 0.001, math.inf]
    assert peers[2].note == "cut off"


def test_child_process_is_replaced_after_a_cut_off():
    with closing(PeerProcess(threads=1, time_limit=60)) as process:
        with pytest.raises(NoResultError, match="cut off"):
            process.call(0.05, time.sleep, 60)
        with pytest.raises(NoResultError, match="failed"):
            process.call(60, math.sqrt, -1)
        assert process.call(60, math.sqrt, 4) == 2


def test_nan_and_wrong_shapes_never_pass_the_check():
    good = np.ones(4)
    assert relative_error((good, good, 1.5 * good), (good,) * 3) == 0.5
    assert relative_error((good, good * np.nan, good), (good,) * 3) == math.inf
    assert relative_error((good[:1], good, good), (good,) * 3) == math.inf
