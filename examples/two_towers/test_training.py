"""Fails until train.py is repaired."""

from train import train

import safegrad


def test_every_weight_learns():
    with safegrad.watch() as watch:
        train(steps=3)
    watch.assert_learning()
