"""The four obligations. A patch is verified only if it meets them all."""

from .accounting import Accounting
from .check import Obligation
from .evidence import Evidence
from .no_rival import NoRival
from .unchanged import NothingElseChanged

# No rival comes last, so that it is named only when the user's choice is all that is missing.
OBLIGATIONS: tuple[Obligation, ...] = (Evidence(), Accounting(), NothingElseChanged(), NoRival())
