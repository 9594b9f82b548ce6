"""Every example in the README and the users' pages runs, and the reference matches the code.

The `python` blocks of a page run in order in one namespace. A block after the line
`<!-- ranks: 2 -->` is instead a whole script for two ranks, and a block after
`<!-- ranks: 2, continued -->` is appended to that script.
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import syncnorm
from tests.support import reference
from tests.support.scripts import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- ranks: ([^>]*) -->\n)?```(.*)\n((?s:.*?))^```$", re.MULTILINE)
# Words that mean something only to those who know the source.
OWN_WORDS = re.compile(r"\b(?:(?:site|tag|label|plan|routine)s?|rows)\b", re.IGNORECASE)


class Examples(NamedTuple):
    alone: list[str]
    scripts: list[str]
    output: list[str]


def examples(page):
    found = Examples([], [], [])
    for marker, language, code in BLOCK.findall(page.read_text()):
        if language == "text":
            found.output.extend(code.splitlines())
        elif language == "python" and marker == "2, continued":
            found.scripts[-1] += code
        elif language == "python":
            (found.scripts if marker else found.alone).append(code)
    return found


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@for_pages(PAGES)
def test_no_block_escapes_the_tests(page):
    text = page.read_text()
    for marker, language, code in BLOCK.findall(text):
        if language == "python":
            assert marker in ("", "2", "2, continued")
        else:
            assert language in ("sh", "text") and not marker, code
            assert not re.search(r"^(import \w|from \S+ import |>>> )", code, re.MULTILINE), code
    assert not re.search(r"```|~~~|<!-- *ranks", BLOCK.sub("", text))


@for_pages([page for page in PAGES if examples(page).alone])
def test_examples_for_one_process(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Inductor would spend most of a minute on C++, and has tests of its own.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for block in examples(page).alone:
        exec(compile(block, str(page), "exec"), namespace)


@for_pages([page for page in PAGES if examples(page).scripts])
def test_examples_for_two_ranks(page, ranks, tmp_path):
    for script in examples(page).scripts:
        printed = run_script(ranks, 2, script, tmp_path)
    if page.name == "tutorial.md":  # it quotes what its one script prints
        assert examples(page).output
        assert set(examples(page).output) <= set(printed.splitlines())


def test_the_readme_keeps_its_promise_under_plain_ddp(ranks):
    source = examples(ROOT / "README.md").alone[0]

    def work(rank):
        example = {}
        exec(source, example)
        model, (x, y) = example["model"], example["batch"]
        whole = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        whole.double().load_state_dict(model.state_dict())
        expected = nn.functional.cross_entropy(whole(x.double()), y)
        expected.backward()

        ddp, own = nn.parallel.DistributedDataParallel(model), (slice(6), slice(6, 8))[rank]
        loss = example["loss"](ddp, (x[own], y[own]))
        loss.backward()
        torch.testing.assert_close(loss, expected.float())
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad.float())
        assert not syncnorm.check(ddp)

    ranks.run(2, work)


@for_pages(PAGES)
def test_pages_use_none_of_our_own_words(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    assert not OWN_WORDS.findall(prose)


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: syncnorm\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(syncnorm.__all__)


def test_the_reference_matches_the_code():
    assert (ROOT / "docs/reference.md").read_text() == reference.render_reference(), (
        "run `make reference`"
    )
