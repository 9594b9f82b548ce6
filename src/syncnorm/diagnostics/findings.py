"""The finding that every diagnostic tool reports, and the renderer for text and HTML."""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from syncnorm.errors import escape_unprintable
from syncnorm.training.statistics import name_layers
from syncnorm.transports.base import format_ranks

_LINE_WIDTH = 100
_NO_FINDINGS = (
    "No problems found. `check` does not run the model, so it can miss code that mixes the samples "
    "of a batch, and layers that only some ranks call. `syncnorm.verify(model, batch)` finds those."
)
_NOTES_HEADING = (
    "Not counted as problems, since a correct job can have these too, for example while it is "
    "being set up or if its ranks hold different models on purpose:"
)


class Finding(NamedTuple):
    """One problem of one layer."""

    code: str  # stable between releases, unlike the texts
    layer: str  # its path without wrappers; empty for the model itself
    problem: str
    cure: str
    ranks: tuple[int, ...] = ()  # where it was found

    @property
    def message(self) -> str:
        return f"{self.problem} {self.cure}".strip()

    def __str__(self) -> str:
        return render_text(Findings([self]))


class Table(NamedTuple):
    """Rows of cells. Columns that are empty in every row are not rendered."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Sequence[int] = ()  # column indices


# A paragraph with code between backticks, paragraphs by their labels, a table, or findings.
type Block = str | dict[str, str] | Table | Findings


class Printable:
    """A result that prints as the blocks of `_get_blocks`, and displays as HTML in a notebook."""

    def _get_blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(render_text, self._get_blocks()))

    def _repr_html_(self) -> str:
        return f"<div>{''.join(map(render_html, self._get_blocks()))}</div>"


class Findings(Printable, list[Finding]):
    """A list that prints as a report, with the layers that share a problem named together.

    Attributes:
        notes: Findings that a correct program can have too, such as parameters that differ before
            DDP has made them equal. They are printed, but are not in the list.
    """

    notes: tuple[Finding, ...] = ()

    def __init__(self, findings: Iterable[Finding] = (), /, notes: Iterable[Finding] = ()) -> None:
        super().__init__(findings)
        self.notes = tuple(notes)

    def _get_blocks(self) -> list[Block]:
        problems: list[Block] = [self] if self else []
        notes: list[Block] = [_NOTES_HEADING, Findings(self.notes)] if self.notes else []
        return problems + notes or [_NO_FINDINGS]


def group_findings(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each distinct problem, whose `layer` is a phrase for its layers and ranks."""
    paths = defaultdict(list)
    for finding in findings:
        paths[finding._replace(layer="")].append(finding.layer)
    ranks = {key: f" on {format_ranks(key.ranks)}" if key.ranks else "" for key in paths}
    return [key._replace(layer=name_layers(each) + ranks[key]) for key, each in paths.items()]


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_error(error: Exception) -> str:
    """The error's class and the first line of its message, as a sentence."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}."


def render_text(block: Block) -> str:
    if isinstance(block, str):
        return _wrap_text(block)
    if isinstance(block, dict):
        indent = max(map(len, block)) + 2
        return "\n".join(_wrap_text(text, label.ljust(indent)) for label, text in block.items())
    if isinstance(block, Findings):
        fields = (map(escape_unprintable, each[:4]) for each in group_findings(block))
        return "\n".join("[{}] {}\n  {}\n  Cure: {}".format(*each) for each in fields)
    columns = []
    for is_right_aligned, (header, *cells) in _get_columns(block):
        width = max(map(len, (header, *cells)))
        pad = str.rjust if is_right_aligned else str.ljust
        columns.append([pad(cell, width) for cell in (header, "-" * width, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def render_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{_escape_html(block)}</p>"
    if isinstance(block, dict):
        entries = (f"<dt>{label}</dt><dd>{_escape_html(x)}</dd>" for label, x in block.items())
        return f"<dl>{''.join(entries)}</dl>"
    if isinstance(block, Findings):
        block = Table(("code", "layers", "problem", "cure"), [x[:4] for x in group_findings(block)])
    columns = []
    for is_right_aligned, (header, *cells) in _get_columns(block):
        style = f'style="text-align:{"right" if is_right_aligned else "left"}"'
        body = [f"<td {style}>{_escape_html(cell)}</td>" for cell in cells]
        columns.append([f"<th {style}>{header}</th>", *body])
    rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True))
    return f"<table>{''.join(rows)}</table>"


def _get_columns(table: Table) -> list[tuple[bool, list[str]]]:
    """For each column that is not empty: whether it is right-aligned, and its header and cells."""
    return [
        (index in table.right_aligned, list(map(escape_unprintable, column)))
        for index, column in enumerate(zip(table.header, *table.rows, strict=True))
        if any(column[1:])
    ]


def _wrap_text(text: str, label: str = "") -> str:
    """Code is never broken across lines, so that it can be copied."""
    joined = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), escape_unprintable(text))
    return textwrap.fill(
        joined,
        _LINE_WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def _escape_html(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", html.escape(escape_unprintable(text)))
