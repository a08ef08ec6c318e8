"""One of these takes part in each run."""

from .live import LiveOverwrites
from .snapshots import Snapshots

OBSERVERS = (Snapshots, LiveOverwrites)
