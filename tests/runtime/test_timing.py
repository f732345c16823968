"""The stopwatch gives the GPU's time, however slow the host is."""

import time

import pytest
import torch

from stridewise.runtime.tuning.timing import Stopwatch

pytestmark = pytest.mark.gpu


def test_a_host_that_outlasts_the_sleep_does_not_show():
    x = torch.zeros(8, device="cuda")

    def run():
        time.sleep(0.005)
        x.add_(1)

    run()
    assert Stopwatch(x.device).medians([run], 5)[0] < 1000


def test_a_run_that_waits_for_the_gpu_is_still_timed():
    x = torch.zeros((), device="cuda")
    assert Stopwatch(x.device).medians([x.item], 3)[0] > 0
