"""The ways in which the probe gets into a process. A host starts it, and decides how a run ends."""
