import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokendyno.stats.intervals import interval_95, percentile

values = st.lists(st.floats(1e-6, 1e6), min_size=2, max_size=30)


@given(values, st.floats(0, 100))
def test_percentile_agrees_with_numpy(sample, percent):
    assert percentile(sample, percent) == pytest.approx(np.percentile(sample, percent))


def test_interval_is_students_t_on_the_logarithms():
    half_width = 4.302653 * math.log(2) / math.sqrt(3)
    assert interval_95([1, 2, 4]) == pytest.approx((2 / math.exp(half_width), 2 * math.exp(half_width)))


@given(values)
def test_interval_holds_the_headline(sample):
    low, high = interval_95(sample)
    assert low <= np.median(sample) <= high


def test_interval_covers_the_truth_95_times_in_100():
    noise = random.Random(1)
    intervals = [interval_95([noise.lognormvariate(0, 0.1) for _ in range(3)]) for _ in range(4000)]
    assert sum(low <= 1 <= high for low, high in intervals) / 4000 == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize("sample", [[], [1.0], [0.0, 1.0], [-1.0, 2.0], [1.0, float("inf")]])
def test_no_interval_where_it_is_undefined(sample):
    assert interval_95(sample) is None
