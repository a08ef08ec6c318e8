"""The program runs eagerly, and fails when it is compiled."""
