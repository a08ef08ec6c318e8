"""The reference gives each rank the mean of the ranks' own gradients, taken without the wrapper's reducer."""

from ...verification.readings.family import Readings

READINGS = Readings()
