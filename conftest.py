"""The cycle collector takes over a third of the time of importing torch and transformers, so it waits for them."""

import gc

_THRESHOLDS = gc.get_threshold()
gc.set_threshold(500_000)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)


def pytest_unconfigure():
    gc.freeze()
