"""Every page of the manual is short and listed, and every link to a page leads somewhere."""

import re
import subprocess

from testhost import PROJECT

FENCED = re.compile(r"(?ms)^ *```.*?^ *```")
LINK = re.compile(r"\]\(([^)#\s]*)(?:#([^)\s]+))?\)")


def tracked():
    listing = ["git", "-c", "safe.directory=*", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=PROJECT, capture_output=True, text=True, check=True).stdout.split("\0")
    return [PROJECT / name for name in names if (PROJECT / name).is_file()]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """The anchors that a forge makes of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in LINK.findall(prose(page)):
        if "://" not in path:
            yield ((page.parent / path).resolve() if path else page), anchor


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page, *link) for page in tracked() if page.suffix == ".md" for link in links(page)]
    assert len(found) > 100
    broken = [
        f"{page.relative_to(PROJECT)}: {target.name}#{anchor}"
        for page, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_that_a_file_names_exists():
    named = {
        (str(file.relative_to(PROJECT)), page)
        for file in tracked()
        for pair in re.findall(r"doc/migd/([\w/-]+\.md)|\b(docs/[\w/-]+\.md)", file.read_text(errors="replace"))
        if (page := "".join(pair))
    }
    assert len(named) > 20
    assert sorted((file, page) for file, page in named if not (PROJECT / page).exists()) == []


def test_every_page_is_short_and_listed_in_the_readme():
    pages = set((PROJECT / "docs").rglob("*.md"))
    assert pages - {target for target, _ in links(PROJECT / "README.md")} == set()
    assert [page.name for page in pages if len(page.read_text().split()) > 2500] == []
