"""The regularized incomplete beta function, differentiable in all its arguments."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_NODE_COUNT = 48
_FIRST_NODE, _LAST_NODE = -2.6, 7.0


def compute_log_beta_cdf(logit: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """log P(logit(X) ≤ `logit`) for X ~ Beta(a, b), in float64.

    The density of logit(X) is log-concave. The tail that excludes its mode is integrated by the
    double-exponential rule, on the scale that the slope and the curvature at `logit` give.
    """
    logit, a, b = torch.broadcast_tensors(logit.double(), a.double(), b.double())
    with torch.no_grad():
        slope = a * (-logit).sigmoid() - b * logit.sigmoid()
        width = 1 / (slope.abs() + ((a + b) * logit.sigmoid() * (-logit).sigmoid()).sqrt()).clamp(min=0.5)
        is_lower = slope > 0
        grid = torch.linspace(_FIRST_NODE, _LAST_NODE, _NODE_COUNT, dtype=torch.float64, device=a.device)
        log_distances = grid - (-grid).exp()
        log_weights = log_distances + (-grid).exp().log1p() + (grid[1] - grid[0]).log()
    nodes = logit[..., None] + (-width).where(is_lower, width)[..., None] * log_distances.exp()
    log_kernel = a[..., None] * logsigmoid(nodes) + b[..., None] * logsigmoid(-nodes)
    log_normalizer = a.lgamma() + b.lgamma() - (a + b).lgamma()
    log_tail = (log_kernel + log_weights).logsumexp(-1) + width.log() - log_normalizer
    return log_tail.where(is_lower, (-log_tail.clamp(max=-1e-12).expm1()).log())
