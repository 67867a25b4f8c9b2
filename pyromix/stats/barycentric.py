"""Barycentric subspace analysis: PCA as a flag of affine spans."""

import math
from functools import partial

from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import pad

from pyromix.geometry import Euclidean, Manifold
from pyromix.geometry.arrays import Array, check_integer, create_generator
from pyromix.stats.barycenters import Span
from pyromix.stats.flag_optimization import optimize_flag, order_by_backward_elimination
from pyromix.stats.karcher import find_mean
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import TensorTuple
from pyromix.stats.span import AffineSpan, normalize_weights
from pyromix.stats.subset_search import Flag, SubsetSearch
from pyromix.stats.subspaces import compute_principal_axes, warn_if_projection_failed
from pyromix.stats.transformer import SubspaceEstimator

RESTART_COUNT = 8
METHODS = ("bsa", "pbs", "fbs")


class BarycentricSubspaceAnalysis(SubspaceEstimator):
    """Find n_components + 1 reference points whose nested affine spans pass closest to the points.

    Args:
        space: The manifold.
        n_components: The dimension k of the largest span.
        method: "bsa" minimizes the unexplained variance summed over the flag. "pbs" minimizes that of the
            largest span, and orders its points backward. "fbs" adds the best point, one at a time.
        sample_limited: Whether the references must be data points.
        max_subsets: The sample-limited search is exhaustive if it needs at most this many subsets.
            Otherwise it exchanges points from several initial flags. The default depends on the sample
            size and the space.
        max_iter: The maximum number of iterations of a free search.
        seed: The seed for the initial flags of a search that is not exhaustive.

    Attributes:
        references_: The reference points, in the order of the flag.
        indices_: Their row indices if they are data points, else None.
        exhaustive_: Whether every choice was tried, so that the result is the global optimum.
        span_: Their `AffineSpan`.
        unexplained_variance_: The mean squared distance to the spans of dimension 0 to k.
        accumulated_unexplained_variance_: Its sum.
    """

    def __init__(
        self,
        space: Manifold,
        n_components: int = 1,
        method: str = "bsa",
        sample_limited: bool = False,
        max_subsets: int | None = None,
        max_iter: int = 300,
        seed: int = 0,
    ) -> None:
        self.space = space
        self.n_components = n_components
        self.method = method
        self.sample_limited = sample_limited
        self.max_subsets = max_subsets
        self.max_iter = max_iter
        self.seed = seed

    def _fit(self, sample: Sample) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {self.method!r}.")
        reference_count = self._get_component_count(sample) + 1
        if self.sample_limited:
            flag, self.exhaustive_ = self._search_sample(sample, reference_count)
            references = sample.points[list(flag)]
            converged = True
            self.indices_ = self._output_format(self._row_indices[list(flag)])
        else:
            references, converged = self._search_manifold(sample, reference_count)
            self.indices_ = None
            self.exhaustive_ = False
        self._span = Span(self.space, references)
        if not self._span.is_independent():
            raise ValueError(
                f"The points span fewer than {reference_count - 1} dimensions; reduce n_components."
            )
        unexplained = self._span.compute_variance_profile(sample)
        self.references_ = self._output_format(self.space.decode(references))
        self._n_features_out = reference_count
        self.span_ = AffineSpan(self.space, self.references_)
        self.unexplained_variance_ = self._output_format(unexplained)
        self.accumulated_unexplained_variance_ = float(unexplained.sum())
        self._set_convergence(converged and self._span.find_projections(sample.points)[1])

    def _search_sample(self, sample: Sample, reference_count: int) -> tuple[Flag, bool]:
        n = len(sample.points)
        last_span_only = self.method == "pbs"
        exact = SubsetSearch(sample)
        closed_form = self.space.constant_curvature is not None
        max_subsets = min(200_000, 10**8 // n) if closed_form else min(300, 10**5 // (n * self.space.dim))
        if self.max_subsets is not None:
            max_subsets = check_integer(self.max_subsets, "max_subsets")
        elif closed_form and self.method == "fbs":
            max_subsets = n * reference_count
        if self.method == "fbs" and n * (reference_count - 1) <= max_subsets:
            return exact.select_forward(reference_count), True
        if (
            self.method != "fbs"
            and sum(
                math.comb(n, k) for k in range(reference_count if last_span_only else 2, reference_count + 1)
            )
            <= max_subsets
        ):
            return exact.search_exhaustively(reference_count, last_span_only), True
        # Without a closed-form projection, search the tangent space and evaluate only the best flags exactly.
        approximate = exact
        if not closed_form:
            offsets = find_mean(sample, warn=False).offsets()
            approximate = SubsetSearch(Sample(Euclidean(self.space.dim), offsets, sample.weights))
        forward_flag = approximate.select_forward(reference_count, exact.select_forward(1))
        if self.method == "fbs":
            return forward_flag, False
        flags = approximate.find_local_optima(
            reference_count, last_span_only, RESTART_COUNT, create_generator(self.seed)
        )[:4]
        if last_span_only:
            return exact.order_backward(
                min(flags, key=lambda flag: exact.compute_objective(flag, last_span_only))
            ), False
        if not closed_form:
            flags += [
                forward_flag,
                *map(
                    exact.order_backward,
                    approximate.find_local_optima(
                        reference_count, True, RESTART_COUNT, create_generator(self.seed)
                    )[:4],
                ),
            ]
        return min(flags, key=exact.compute_accumulated_cost), False

    def _search_manifold(self, sample: Sample, reference_count: int) -> tuple[Tensor, bool]:
        center = find_mean(sample, warn=False)
        variances, axes = compute_principal_axes(sample, center.offsets(), reference_count - 1)
        if variances[reference_count - 2] <= 1e-14 * variances[0] + 1e-28:
            raise ValueError(
                f"The points span fewer than {reference_count - 1} dimensions; reduce n_components."
            )
        stds = variances[: reference_count - 1].sqrt().minimum(self.space.compute_cut_time(axes) / 6)
        references = self.space.step(center.state, pad(axes * stds[:, None], (0, 0, 1, 0)))
        search = partial(optimize_flag, sample, stds=stds, max_iter=check_integer(self.max_iter, "max_iter"))
        if self.method == "fbs":
            converged = center.converged
            for k in range(2, reference_count + 1):
                references[:k], _, search_converged = search(references[:k], [k], last_reference_only=True)
                converged &= search_converged
            return references, converged
        span_sizes = list(range(1, reference_count + 1))
        references, cost, converged = search(references, span_sizes)
        if self.method == "pbs":  # Initialize from the BSA solution.
            references, cost, converged = search(references, span_sizes := [reference_count])
        if self.space.constant_curvature != 0:
            # The mean can lie far from all the data, so the best flag of data points is a second start.
            sample_span = self._find_initial_flag(sample, reference_count)
            if (
                sample_span.is_independent()
                and sample_span.compute_variance_profile(sample)[span_sizes[0] - 1 :].sum() < cost
            ):
                references, _, converged = search(sample_span.references, span_sizes)
        return references[
            order_by_backward_elimination(sample, references)
        ] if self.method == "pbs" else references, converged

    def _find_initial_flag(self, sample: Sample, reference_count: int) -> Span:
        rows = slice(None, None, max(1, len(sample.points) // max(100, 2 * reference_count)))
        thinned = Sample(self.space, sample.points[rows], normalize_weights(sample.weights[rows]))
        search = BarycentricSubspaceAnalysis(self.space, method=self.method, max_subsets=1, seed=self.seed)
        return Span(self.space, thinned.points[list(search._search_sample(thinned, reference_count)[0])])

    def _find_projections(self, points: Tensor) -> TensorTuple:
        position, search_converged = self._span.find_projections(points)
        warn_if_projection_failed(search_converged)
        return position

    def _compute_scores(self, points: Tensor) -> Tensor:
        return normalize_weights(self._find_projections(points)[1])

    def _project_states(self, points: Tensor) -> Tensor:
        return self._find_projections(points)[0]

    def inverse_transform(self, X: Array) -> Array:
        """Return the barycenters for the barycentric coordinates X (..., n_components + 1)."""
        check_is_fitted(self)
        return self.span_.barycenter(X)
