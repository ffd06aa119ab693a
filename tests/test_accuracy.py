import numpy as np
import pytest

from graphferry.accuracy import compare

NAN, INF = np.nan, np.inf


def test_error_is_the_ratio_of_norms():
    assert compare([3.0, 4.5], [3.0, 4.0], 0.2).error == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("got", "want", "status"),
    [
        ([1.00001, 2.0], [1.0, 2.0], "passed"),
        ([1.001, 2.0], [1.0, 2.0], "failed"),
        ([[1.0, 2.0]], [1.0, 2.0], "failed"),
        (np.float32([1, 2]), np.float64([1, 2]), "failed"),
        ([2**60 + 1], [2**60], "failed"),
        ([True, False], [True, False], "passed"),
        ([NAN, INF, 1.0], [NAN, INF, 1.0], "passed"),
        ([NAN, 1.0], [1.0, NAN], "failed"),
        ([-INF, 1.0], [INF, 1.0], "failed"),
        ([INF, 1.0], [2.0, 1.0], "failed"),
        ([NAN], [NAN], "inconclusive"),
        (np.zeros(0), np.zeros(0), "inconclusive"),
        ([0.0, 0.0], [0.0, 0.0], "inconclusive"),
        ([2e-9], [1e-9], "inconclusive"),
        ([1.00001e-9], [1e-9], "passed"),
        ([0.5], [1e-9], "failed"),
        ([1.1e300, 1e300], [1e300, 1e300], "failed"),
        (np.float16([60000, 60000]), np.float16([60000, 60000]), "passed"),
    ],
)
def test_status(got, want, status):
    result = compare(got, want, 1e-4)
    assert (result.status, bool(result)) == (status, status == "passed")
