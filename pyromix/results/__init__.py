"""What a fit gives: thin facades over the population and the subjects."""

from pyromix.results.fit import Fit, load
from pyromix.results.identity import same_identity
from pyromix.results.posterior import Posterior
from pyromix.results.summary import Summary

__all__ = ["Fit", "Posterior", "Summary", "load", "same_identity"]
