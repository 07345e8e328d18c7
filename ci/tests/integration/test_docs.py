"""The manual's Python examples run, and its links lead somewhere.

A page's examples share one namespace and an empty folder. One that follows `<!-- not run: reason -->` is only parsed.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(?:python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each one's code, with the page's own line numbers, and whether it should run."""
    text = page.read_text(encoding="utf-8")
    for found in EXAMPLE.finditer(text):
        yield compile("\n" * text.count("\n", 0, found.start(2)) + found[2], str(page), "exec"), found[1] is None


def run_examples(page):
    namespace, ran = {"__name__": "__main__"}, 0
    for code, runnable in examples(page):
        if runnable:
            exec(code, namespace)
            ran += 1
    return ran


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if "```py" in page.read_text(encoding="utf-8")], ids=page_name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    assert run_examples(page) + text.count("<!-- not run:") == text.count("```py")


def test_a_broken_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- not run: a sketch -->\n```python\nunknown\n```\n```python\nx = 0\n```\n```python\n1 / x\n```\n"
    )
    with pytest.raises(ZeroDivisionError) as failure:
        run_examples(page)
    assert failure.traceback[-1].lineno + 1 == 9


def without_examples(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or target.suffix != ".md" or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", without_examples(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "shapes" / "README.md"], ids=page_name)
def test_a_pages_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!\w+:)([^)]+)", re.sub(r"`[^`]*`", "", without_examples(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []
