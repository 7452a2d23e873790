"""The manual's examples run and its links resolve. Docstrings run through --doctest-modules.

A page's Python blocks run in order and share their names. A block of `>>>` lines is a doctest.
One that cannot run everywhere is only compiled, if the line above its fence is a comment like
`<!-- not run: needs a GPU -->`.
"""

import doctest
import re
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import convgrad as cg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<mark> *<!-- not run: .+ -->\n+)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)


def read(page: Path) -> str:
    return page.read_text("utf-8")


def examples(page: Path) -> list[re.Match[str]]:
    return [block for block in BLOCK.finditer(read(page)) if block["language"].startswith("py")]


def run(block: re.Match[str], page: Path, names: dict[str, object]) -> None:
    # Blank lines in front make a traceback point at the right line of the page.
    above = "\n" * block.string.count("\n", 0, block.start("code"))
    code = above + textwrap.dedent(block["code"])
    if not code.lstrip().startswith(">>>"):
        program = compile(code, page, "exec")
        if not block["mark"]:
            exec(program, names)
        return
    test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
    for example in test.examples:
        compile(example.source, page, "exec")
    if not block["mark"]:
        test.globs = names
        assert not doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Keep what an example writes or switches on from reaching the checkout or other tests."""
    monkeypatch.chdir(tmp_path)
    threads = cg.get_num_threads()
    yield
    cg.set_num_threads(threads)
    for adapter in ("convgrad.torch", "convgrad.jax"):
        if adapter in sys.modules:
            sys.modules[adapter].disable()


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page):
    names = {"__name__": "example"}
    for block in examples(page):
        run(block, page, names)


def anchors(page: Path) -> set[str]:
    """The headings of a page, named as GitHub names them."""
    headings = re.findall(r"^#+ +(.+)$", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    parts = urlsplit(link)
    target = page.parent / unquote(parts.path) if parts.path else page
    if not target.exists():
        return False
    return target.suffix != ".md" or not parts.fragment or parts.fragment in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]+`", "", BLOCK.sub("", read(page)))
    links = re.findall(r"(?:\]\(|\b(?:src|href)=\")([^\s)\"]+)", prose)
    assert [link for link in links if not urlsplit(link).scheme and not resolves(link, page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_scripts_that_a_page_names_exist(page):
    scripts = re.findall(r"\b(?:benchmarks|examples|tests|tools)/[\w/]+\.py\b", read(page))
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_the_architecture_lists_every_folder():
    rows = re.findall(r"^\| (`.+?) \|", read(ROOT / "docs/architecture.md"), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", " ".join(rows)))
    assert {path.parent.name for path in ROOT.glob("src/convgrad/*/__init__.py")} <= listed
