"""The longitudinal model's decoder for tables: a spline of the stage for each feature."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.decoders.linear import Linear
from pyromix.numerics.distributions import Hyperbolic, build_normal
from pyromix.numerics.linear_algebra import compute_weighted_gram
from pyromix.numerics.parameters import Prior, Role

_GRID_SIZE = 96  # intervals on which the spline is tabulated
_MARGIN = 0.4  # of the initial stages' range: one margin holds the outer knots, curves level off in the next
_OUTER_KNOTS = (0.4, 1.0)  # in margins; a fit can move fast subjects far beyond their initial stages
_OFFSET_PRIOR = build_normal(0.0, 3.0)
_LOADING_PRIOR = build_normal(0.0, 1.0)
_DELAY_PRIOR = build_normal(0.0, 0.1)
_CURVATURE_SMOOTHING = 0.05


class Spline(Linear):
    """Feature f is offset + curve(stage + sources @ delays) + sources @ loadings, with a curve of its own.

    The stage is the first latent coordinate. A curve's slope is linear between knots, and falls to 0
    beyond them. Its log prior is concave, and keeps it straight unless the data bend it.

    Args:
        knots: The number of knots, spread over the stages of the training visits and somewhat beyond.
        stiffness: The prior's penalty on the norm of each curve's second derivative.
    """

    parameter_roles: ClassVar = {
        **Linear.parameter_roles,
        "curvature": Role.FEATURE_MEAN,
        "delays": Role.FEATURE_MEAN,
    }
    grid_limits: Tensor
    basis: Tensor  # (grid intervals, 3, knots): each interval's quadratic, for the slope and the curvatures

    def __init__(self, knots: int = 15, stiffness: float = 8.0) -> None:
        if knots < 6 or stiffness <= 0:
            raise ValueError(
                f"Spline needs knots of at least 6 and a positive stiffness: got {knots}, {stiffness}."
            )
        super().__init__(knots=knots, stiffness=stiffness)

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        self.curvature = nn.Parameter(torch.zeros(self.config["knots"] - 1, self.n_outputs))
        self.delays = nn.Parameter(torch.zeros(latent_dim - 1, self.n_outputs))
        self.register_buffer("grid_limits", torch.zeros(2))
        self.register_buffer("basis", torch.zeros(_GRID_SIZE, 3, self.config["knots"]))
        self.place_basis(torch.linspace(-2.5, 2.5, 2))

    @torch.no_grad()
    def place_basis(self, first: Tensor) -> None:
        """Place the knots over these values of the stage."""
        low, high = first.quantile(first.new_tensor([0.005, 0.995])).clamp(-6, 6).round(decimals=1).tolist()
        low, high = min(low, -1.0), max(high, 1.0)
        margin = _MARGIN * (high - low)
        grid = torch.linspace(low - 2 * margin, high + 2 * margin, _GRID_SIZE + 1)
        outer = margin * torch.tensor(_OUTER_KNOTS)
        inner = torch.linspace(low, high, self.config["knots"] - 2 * len(outer))
        knots = torch.cat([low - outer.flip(0), inner, high + outer])
        width = knots.diff()
        weights = (-0.5 * grid.square()).softmax(0)
        ramps = ((grid[:, None] - knots[:-1]) / width).clamp(0, 1) * width.sqrt()
        window = ((grid - grid[0]).minimum(grid[-1] - grid) / margin).clamp(max=1)
        slopes = nn.functional.pad(ramps - weights @ ramps, (1, 0), value=1.0) * window[:, None]
        step = grid[1] - grid[0]
        values = nn.functional.pad(torch.cumulative_trapezoid(slopes, grid, dim=0), (0, 0, 1, 0))
        values = values - weights @ values
        self.basis.copy_(torch.stack([values[:-1], slopes[:-1] * step, slopes.diff(dim=0) * step / 2], 1))
        self.grid_limits.copy_(grid[[0, -1]])

    def forward(self, z: Tensor) -> Tensor:
        # Rows come last, since broadcasting along a few features is ten times slower.
        stages, sources = z.reshape(-1, z.shape[-1]).T.contiguous().tensor_split([1])
        table = self.basis @ torch.cat([self.loadings[:1], self.curvature])
        if self.latent_dim == 1:
            values = self._interpolate(table, stages) + self.offset[:, None]
        else:
            curves = self._interpolate(table, torch.addmm(stages, self.delays.T, sources))
            values = torch.addmm(curves + self.offset[:, None], self.loadings[1:].T, sources)
        return values.T.contiguous().view(*z.shape[:-1], *self.shape)

    def _interpolate(self, table: Tensor, stages: Tensor) -> Tensor:
        """(columns, rows) the curves `table` (intervals, 3, columns) at `stages` (columns or 1, rows)."""
        low, high = self.grid_limits
        coordinate = nn.functional.hardtanh(
            (stages - low) * (_GRID_SIZE / (high - low)), 0.0, _GRID_SIZE - 1e-4
        )
        cell = coordinate.detach().nan_to_num(0.0).floor()
        fraction = coordinate - cell
        index = (cell + torch.arange(0, table[:, 0].numel(), _GRID_SIZE, device=cell.device)[:, None]).long()
        constant, linear, quadratic = (
            part.index_select(0, index.flatten()).view(index.shape)
            for part in table.permute(1, 2, 0).flatten(1)
        )
        return torch.addcmul(constant, fraction, torch.addcmul(linear, fraction, quadratic))

    def get_mean_loadings(self) -> Tensor:
        return torch.cat([self.loadings[:1], self.loadings[1:] + self.delays * self.loadings[0]])

    @torch.no_grad()
    def fit_output_layer(self, z: Tensor, values: Tensor, precision: Tensor) -> None:
        """Set all but the delays by penalized least squares, with a precision for each value."""
        curves = self._interpolate(self.basis, z[:, :1].T).T
        inputs = torch.cat([torch.ones_like(z[:, :1]), curves[:, :1], z[:, 1:], curves[:, 1:]], 1)
        gram, products = compute_weighted_gram(inputs, values, precision)
        linear_count = self.latent_dim + 1
        prior_precision = torch.ones_like(products)
        for _ in range(6):  # the prior, as a normal one whose variance follows the coefficients
            coefficients = torch.linalg.solve(gram + torch.diag_embed(prior_precision), products)
            norm = (
                coefficients[:, linear_count:].square().sum(1, keepdim=True) + _CURVATURE_SMOOTHING**2
            ).sqrt()
            prior_precision[:, linear_count:] = self.config["stiffness"] / norm
        self.initialize(coefficients[:, 0], coefficients[:, 1:linear_count].T)
        self.curvature.copy_(coefficients[:, linear_count:].T)

    def get_priors(self) -> Iterator[Prior]:
        curvature_prior = Hyperbolic(self.config["stiffness"], _CURVATURE_SMOOTHING, len(self.curvature))
        yield Prior("decoder_offset", _OFFSET_PRIOR, self.offset)
        yield Prior("decoder_loading", _LOADING_PRIOR, self.loadings)
        yield Prior("decoder_delay", _DELAY_PRIOR, self.delays)
        yield Prior("decoder_curvature", curvature_prior, self.curvature.T)

    def describe(self) -> str:
        return f"a spline with {self.config['knots']} knots for each feature"
