import os

import pytest


@pytest.fixture
def full():
    """`make stress` runs these tests at length. Otherwise they are a quick sample."""
    return os.environ.get("STRESS") == "full"


@pytest.fixture
def seed():
    return int(os.environ.get("SEED") or 0)
