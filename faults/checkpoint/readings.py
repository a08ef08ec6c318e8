"""The reference is the run in which the segments in question are not checkpointed."""

from ...verification.readings.family import Readings

READINGS = Readings()
