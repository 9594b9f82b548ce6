"""The two tables of `syncnorm.migrations`."""

import importlib
import inspect
import pkgutil

import pytest
from torch import nn

from syncnorm import migrations


@pytest.mark.parametrize(("old_name", "new_name"), migrations.MOVED_NAMES.items())
def test_old_name_resolves_to_its_current_location(old_name, new_name):
    expected = pkgutil.resolve_name(f"syncnorm.{new_name}")
    assert pkgutil.resolve_name(f"syncnorm.{old_name}") is expected


def test_unlisted_names_do_not_resolve():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("syncnorm.models.never_existed")
    with pytest.raises(AttributeError, match="has no attribute 'ModuleContext'"):
        pkgutil.resolve_name("syncnorm.nn.site:ModuleContext")


def test_module_with_a_moved_name_keeps_its_source():
    module = importlib.import_module("syncnorm.transports.base")
    assert module.__loader__.get_source(module.__name__) == inspect.getsource(module)


def test_attributes_are_renamed_in_place_and_only_for_their_class():
    state = {"first": 1, "_site": 2, "last": 3}
    renamed = migrations.rename_attributes(nn.Identity(), state)
    assert list(renamed.items()) == [("first", 1), ("_sync_context", 2), ("last", 3)]
    assert migrations.rename_attributes(object(), state) == state


def test_user_attribute_with_an_old_name_is_kept():
    state = {"_site": "hospital A", "_sync_context": 2}
    assert migrations.rename_attributes(nn.Identity(), state) == state
