"""The base class of the dimensionality reductions, as scikit-learn transformers."""

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyromix.geometry.arrays import Array, as_tensor, check_integer, convert_like
from pyromix.geometry.functions import squared_norm
from pyromix.stats.base import Estimator, warn_caller
from pyromix.stats.sample import Sample
from pyromix.stats.subspaces import apply_to_batch


class SubspaceEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator of a low-dimensional subspace that approximates the points."""

    n_components: int | None
    _n_features_out: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit_transform(self, X: Array, y: Array = None, sample_weight: Array = None) -> Array:
        """Fit to the points X and return their scores. `y`, which pipelines pass, is ignored."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def transform(self, X: Array) -> Array:
        """Return the scores (..., outputs) of the points X (..., *space.shape)."""
        return convert_like(apply_to_batch(self._compute_scores, self._validate_points(X)), X)

    def inverse_transform(self, X: Array) -> Array:
        """Return the points (..., *space.shape) of the subspace that have the scores X (..., outputs)."""
        check_is_fitted(self)
        states = self._reconstruct_states(as_tensor(X, "X", (self._n_features_out,)))
        return convert_like(self.space.decode(states), X)

    def project(self, points: Array) -> Array:
        """Return the nearest points (..., *space.shape) of the subspace."""
        states = apply_to_batch(self._project_states, self._validate_points(points, "points"))
        return convert_like(self.space.decode(states), points)

    def score(self, X: Array, y: Array = None) -> float:
        """Return minus the mean squared distance from the points X to the subspace. `y` is ignored."""
        states = self._validate_points(X).detach()
        projections = apply_to_batch(self._project_states, states)
        return -float(squared_norm(self.space.offset(projections, states)).mean())

    def _report_unused_target(self, message: str) -> None:
        # FeatureUnion and the parameter searches pass labels to a transformer's fit, so this cannot raise.
        warn_caller(message)

    def _get_component_count(self, sample: Sample) -> int:
        maximum = min(self.space.dim, len(sample.points) - 1)
        if self.n_components is None:
            return maximum
        return check_integer(self.n_components, "n_components", maximum=maximum)

    def _get_min_sample_count(self) -> int:
        return 2

    def _compute_scores(self, points: Tensor) -> Tensor:
        """Map states (n, state) to scores (n, outputs)."""
        raise NotImplementedError

    def _project_states(self, points: Tensor) -> Tensor:
        """Map states (n, state) to the nearest states of the subspace."""
        raise NotImplementedError

    def _reconstruct_states(self, scores: Tensor) -> Tensor:
        """Map scores (..., outputs) to states (..., state)."""
        raise NotImplementedError
