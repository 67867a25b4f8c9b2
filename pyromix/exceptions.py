"""The warnings that pyromix raises."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged."""


class ExtrapolationWarning(UserWarning):
    """A prediction lies far outside the times or the values that the model was fitted on."""
