"""The theorems of Tadipatri and Vidyasagar (arXiv 2303.16241), as tools."""

from shbjax.theory._conditions import Condition, Recommendation, Report, check, recommend
from shbjax.theory._moments import Moments, block_variance, measure_oracle
from shbjax.theory._rates import RateFit, SamplePaths, fit_rate, sample_paths

__all__ = [
    "Condition",
    "Moments",
    "RateFit",
    "Recommendation",
    "Report",
    "SamplePaths",
    "block_variance",
    "check",
    "fit_rate",
    "measure_oracle",
    "recommend",
    "sample_paths",
]
