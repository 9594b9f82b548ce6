"""Act on a module when it is imported. `syncnorm run` loads this file before PyTorch, by its path,
so it may import the standard library only."""

import sys
from collections.abc import Callable, Container, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """An entry for `sys.meta_path` that calls `imported(module)` once one of `names` has run."""

    def __init__(self, names: Container[str], imported: Callable[[ModuleType], None]) -> None:
        self.names, self.imported = names, imported
        self.running = 0  # how many of those modules are being imported now

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.names:
            return None
        for finder in list(sys.meta_path):
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Takes the place of a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, hook: ImportHook) -> None:
        self._spec, self._hook = spec, hook
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._hook.running += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.running -= 1
        self._hook.imported(module)
