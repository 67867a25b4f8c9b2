"""The Kalman filter's parallel scans against a sequential loop, with very unequal visit counts."""

import pytest
import torch

from pyromix.likelihoods.kalman import KalmanFilter
from pyromix.numerics.scan import Scan

VISIT_COUNTS = {
    "single visits": ([1, 1, 1], 0),
    "even": ([5, 7, 6, 8], 0),
    "one long": ([3] * 100 + [70] + [2] * 50, 1),
    "one long among single visits": ([40] + [1] * 200, 1),
    "three sizes": ([2] * 3000 + [16] * 100 + [130], 2),
}


def run_sequential_filter(decay, process_variance, precision, residual):
    """The predicted mean, and the smoothed mean and variance."""
    mean = 0.0
    variance = 0.0
    rows = []
    for row_decay, row_process_variance, row_precision, value in zip(
        decay, process_variance, precision, residual.unbind(-2), strict=True
    ):
        predicted = row_decay * mean + 0 * value
        predicted_variance = row_decay**2 * variance + row_process_variance
        variance = predicted_variance / (1 + row_precision * predicted_variance)
        mean = predicted + variance * row_precision * (value - predicted)
        rows.append((row_decay, predicted, predicted_variance, mean, variance))
    smoothed = [(mean, variance)]
    for (*_, filtered_mean, filtered_variance), (row_decay, predicted, predicted_variance, *_) in zip(
        rows[-2::-1], rows[:0:-1], strict=True
    ):
        smoother_gain = filtered_variance * row_decay / predicted_variance
        mean = filtered_mean + smoother_gain * (mean - predicted)
        variance = filtered_variance + smoother_gain**2 * (variance - predicted_variance)
        smoothed.append((mean, variance))
    return [
        torch.stack(series, -2) for series in ([row[1] for row in rows], *zip(*smoothed[::-1], strict=True))
    ]


@pytest.mark.parametrize("name", VISIT_COUNTS)
def test_values_and_gradients_match_sequential_filter(name):
    counts = torch.tensor(VISIT_COUNTS[name][0])
    split_count = VISIT_COUNTS[name][1]
    subscan = scan = Scan.from_visit_counts(counts.repeat_interleave(counts))
    for _ in range(split_count):
        subscan = subscan.longer[1]
    assert subscan.longer is None

    has_previous = torch.cat([torch.arange(count) > 0 for count in counts])[:, None]
    draws = torch.rand(
        6, len(has_previous), 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    draws.requires_grad_()
    # The decay is near 1, so that distant rows affect the result.
    inputs = has_previous * (1 - 0.01 * draws[0]), 0.001 + 0.001 * draws[1], draws[2] * (draws[3] > 0.3)
    kalman_filter = KalmanFilter.from_transitions(*inputs, scan)
    actual = [kalman_filter.predict(draws[4:]), *kalman_filter.smooth(draws[4:])]
    expected = run_sequential_filter(*inputs, draws[4:])
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(sum(rows.square().sum() for rows in results), draws, retain_graph=True)
        for results in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
