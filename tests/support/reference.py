"""Write docs/reference.md: a signature and one sentence for each name in docs/api.md."""

import inspect
import pkgutil
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
HEADER = """\
<!-- `make reference` writes this page from the code. -->
# Reference

`help(syncnorm.convert)` explains every argument, and so does the [full API](api.md) in the built
manual. Layers are called as `layer(input, mask=None, residual=None)`.
"""
# Users receive objects of these classes, and do not build them.
RESULTS = {"EvenBatches", "LayerReading", "Monitor", "Patch", "Verification"}
# These mean what they do in PyTorch.
OVERRIDES = {"extra_repr", "forward", "load_state_dict", "register_buffer", "state_dict", "train"}


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    untyped = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(untyped))


def format_entry(name, target, indent=""):
    is_error = inspect.isclass(target) and issubclass(target, Exception)
    arguments = "" if is_error or name in RESULTS else format_signature(target)
    paragraph = " ".join(inspect.getdoc(target).split("\n\n")[0].split())
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
    return f"{indent}- `{name}{arguments}`<br>{sentence}"


def format_entries(path):
    target = pkgutil.resolve_name(path)
    if inspect.ismodule(target):
        return [line for name in target.__all__ for line in format_entries(f"{path}.{name}")]
    name = target.__name__ if target.__name__ in RESULTS else path.removeprefix("syncnorm.")
    lines = [format_entry(name, target)]
    if inspect.isclass(target) and not name.startswith("integrations."):
        for key in vars(target):
            member = getattr(target, key, None)
            if inspect.isroutine(member) and key[0] != "_" and key not in OVERRIDES:
                lines.append(format_entry(f".{key}", member, indent="    "))
    return lines


def render_reference():
    lines = [HEADER.rstrip()]
    for line in (DOCS / "api.md").read_text().splitlines():
        if line.startswith("## "):
            lines += ["", line, ""]
        elif line.startswith("::: "):
            lines += format_entries(line.removeprefix("::: "))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(render_reference())
