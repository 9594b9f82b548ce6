"""The whole zoo, for `make test-zoo`. A plain pytest run does not collect this file."""

import pytest

from tests.integrations import zoo


@pytest.mark.parametrize("name", [*zoo.ZOO, *zoo.PRETRAINED])
def test_architecture(ranks, name):
    zoo.check_architecture(ranks, name)
