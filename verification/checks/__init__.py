"""The four checks. A patch is verified only if it passes them all."""

from .check import Check
from .evidence import Evidence
from .reading import Accounting, NoOtherReading
from .unchanged import NothingElseChanged

# The check for other readings comes last, so that it is named only when the user's choice is all that is missing.
CHECKS: tuple[Check, ...] = (Evidence(), Accounting(), NothingElseChanged(), NoOtherReading())
