"""Python runs this file first in every process under `syncnorm run`.

It patches when the program imports PyTorch, and not before. So a script can still set variables
such as `OMP_NUM_THREADS` first, and processes that need no PyTorch start as quickly as ever. For
the same reason, this file imports only the standard library at its top.
"""

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_patches = contextlib.ExitStack()  # never closed: they last as long as the process
_NO_STEP = (
    "NOT JUDGED: there is no report, since no step of a `torch.optim.Optimizer` followed a call of "
    "a model. A call or a step inside a compiled function is not seen."
)


class _Announcer:
    """Prints the line that says what the patch has changed, and the report, each once in a job.

    Rank 0 prints the line at its first optimizer step, when the models are built, or else at the
    end. Rank 0 may be a child of the process that the user started, so they share a directory.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._directory, self._options = Path(settings["directory"]), settings["options"]
        self._whole_batch_names = settings["whole_batch"]
        self._has_report = settings.get("report") is not None
        self._patch: Any = None
        self._rank: int | None = None
        self._has_stepped = False

    def attach(self, patch: Any) -> None:
        from torch.compiler import is_compiling
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        def before_step(*_: object) -> None:
            if not is_compiling() and not self._has_stepped:
                self._has_stepped = True
                self._print_once("changes", f"syncnorm run: {self._format_changes()}")

        self._patch, patch.on_change = patch, self._save_changes
        register_optimizer_step_pre_hook(before_step)

    def finish(self) -> None:
        """Called when the process that the user started ends."""
        try:
            text = (self._directory / "latest").read_text()
        except OSError:
            text = self._format_changes()
        self._print_once("changes", f"syncnorm run: {text}")
        if self._has_report:
            self.print_report(f"syncnorm report: {_NO_STEP}")
        shutil.rmtree(self._directory, ignore_errors=True)

    def print_report(self, text: str) -> None:
        self._print_once("report", text)

    def _save_changes(self) -> None:
        """Store the line at each change, since a forked child runs no exit handlers."""
        self._store_rank()
        with contextlib.suppress(OSError):
            temporary = self._directory / str(os.getpid())
            temporary.write_text(self._format_changes())
            temporary.replace(self._directory / "latest")

    def _print_once(self, topic: str, text: str) -> None:
        if not self.is_first_rank():
            return
        try:
            (self._directory / topic).touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:  # This process runs on another host, which does not have the directory.
            pass
        print(text, file=sys.stderr, flush=True)

    def _store_rank(self) -> None:
        dist = sys.modules.get("torch.distributed")
        if dist is not None and dist.is_available() and dist.is_initialized():
            self._rank = dist.get_rank()  # Stored, since the group may be destroyed before exit.

    def is_first_rank(self) -> bool:
        self._store_rank()
        if self._rank is not None:
            return self._rank == 0
        names = ("RANK",) if "RANK" in os.environ else _RANK_VARIABLES
        return all(os.environ.get(name, "0") in ("0", "-1") for name in names)

    def _format_changes(self) -> str:
        converted = self._patch.converted if self._patch else {}
        if converted:
            causes = ", ".join(f"{count} through {cause}" for cause, count in converted.items())
            text = f"synchronized {_format_layer_count(sum(converted.values()))} ({causes})."
        else:
            text = "synchronized no layer: " if self._whole_batch_names else "changed nothing: "
            if self._options.get("ddp"):
                text += "no plain batch norm went into a converter or DDP."
            else:
                text += "no layer was built as or converted to nn.SyncBatchNorm."
        if self._whole_batch_names:
            text += f" On the whole batch: {', '.join(self._whole_batch_names)}."
        if self._patch and self._patch.left_plain:
            layer_count = _format_layer_count(self._patch.left_plain)
            text += f" DDP holds {layer_count} of plain batch norm: pass --ddp to synchronize them."
        return text


def _format_layer_count(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


def _install() -> None:
    settings = json.loads(os.environ["SYNCNORM_RUN"])
    if "directory" not in settings:  # this is the process that the user started
        settings.update(directory=tempfile.mkdtemp(prefix="syncnorm-run-"), owner=os.getpid())
        os.environ["SYNCNORM_RUN"] = json.dumps(settings)
    announcer = _Announcer(settings)

    @atexit.register
    def finish() -> None:
        if os.getpid() == settings["owner"]:  # Forked children inherit this handler.
            announcer.finish()

    def on_import(module: object) -> None:
        if hook.running:  # syncnorm is importing PyTorch, and is not ready yet
            return
        hook.names = ()
        if hook in sys.meta_path:
            sys.meta_path.remove(hook)
        if importlib.util.find_spec("syncnorm") is None:
            reason = f"{sys.executable} cannot import syncnorm, so this process is NOT patched."
            print(f"syncnorm run: {reason}", file=sys.stderr)
            return
        patch = importlib.import_module("syncnorm").patch(**settings["options"])
        announcer.attach(patch)
        if settings["whole_batch"] or settings["group_size"]:
            from syncnorm.cli.options import apply_group_size, apply_whole_batch

            _patches.enter_context(apply_whole_batch(settings["whole_batch"]))
            if settings["group_size"]:
                _patches.enter_context(apply_group_size(settings["group_size"], patch))
        if settings.get("report") is not None:
            from syncnorm.cli.reporter import Reporter

            Reporter(settings["report"], announcer.is_first_rank, announcer.print_report).install()

    hook = _load_source_file("conversion/import_hook.py").ImportHook(
        {"torch", "syncnorm"}, on_import
    )
    sys.meta_path.insert(0, hook)


def _load_source_file(path: str) -> Any:
    """Run one file of the package. Importing it would import the package, and so PyTorch."""
    source = Path(__file__).parents[2] / path
    spec: Any = importlib.util.spec_from_file_location(f"_syncnorm_{source.stem}", source)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_shadowed_sitecustomize() -> None:
    """Leave `sys.path` as it would have been, and run the `sitecustomize` that this one hides."""
    directory = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != directory]
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    if "SYNCNORM_RUN" in os.environ:
        _install()
    _run_shadowed_sitecustomize()
