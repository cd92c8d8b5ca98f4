import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_judging_lists_exactly_the_findings_that_the_code_can_give():
    findings = (ROOT / "docs" / "judging.md").read_text().partition("### The solution fails")[2]
    documented = set(re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\| (`.*?) \|", findings, re.M))))
    packages = ("judge", "engine", "languages", "families")
    source = "".join(
        file.read_text() for name in packages for file in (ROOT / "harness" / name).rglob("*.py")
    )
    assert {code for code in documented if f'"{code}"' not in source} == set()
    assert set(re.findall(r'(?:code=|Failure\(\s*)"([\w-]+)"', source)) - documented == set()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
