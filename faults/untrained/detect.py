"""The observers for weights that do not learn. The later ones build on the earlier."""

from .optimizers import Optimizers
from .registration import Registration
from .strays import Strays
from .terms import Terms

OBSERVERS = (Strays, Registration, Optimizers, Terms)
