"""Take a class from the manual, so that the tests run the text that users copy."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/trainers.md"


def load_recipe(name):
    blocks = re.findall(r"^```(?:py|python)\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    (block,) = [block for block in blocks if f"class {name}(" in block]
    namespace = {"__name__": __name__}
    exec(block, namespace)
    return namespace[name]
