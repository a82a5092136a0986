import re
from collections import Counter
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from headway import AsyncLLMEngine, EngineConfig
from headway.api.app import create_app
from headway.api.generation.request import NEUTRAL_VALUES, WITHOUT_EFFECT
from headway.api.http.keys import Keys
from headway.cli import app as command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def quoted_in(*pages):
    """Everything that they set as code."""
    text = "\n".join((ROOT / "docs" / page).read_text() for page in pages)
    return " ".join(re.findall(r"`([^`]+)`", re.sub(r"```\w*", "`", text)))


def test_every_route_and_field_is_listed():
    spec = create_app(AsyncLLMEngine(EngineConfig()), Keys([], None), 30).openapi()
    fields = {name for schema in spec["components"]["schemas"].values() for name in schema.get("properties", ())}
    listed = set(re.findall(r"[\w/{}]+", quoted_in("api.md")))
    assert set(spec["paths"]) <= listed
    pages = "api.md", "anthropic.md", "responses.md", "structured-output.md", "batch-api.md", "embeddings.md"
    listed |= set(re.findall(r"\w+", quoted_in(*pages)))
    assert fields | set(NEUTRAL_VALUES) | WITHOUT_EFFECT <= listed


def test_every_flag_of_serve_is_listed():
    flags = {name for param in get_command(command).commands["serve"].params for name in param.opts if name[0] == "-"}
    assert flags <= set(re.findall(r"[\w-]+", quoted_in("serving.md")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """By GitHub's rules for anchors. `make docs` checks those of MkDocs, and doesn't see the README."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:server|kernels|tests|benchmarks)/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and path != "kernels/__init__.py"] == []


def test_no_source_folder_has_more_than_sixteen_modules():
    counts = Counter(file.parent for top in ("server", "kernels") for file in (ROOT / top).rglob("*.py"))
    assert [folder for folder, count in counts.items() if count > 16] == []


def test_readme_lists_the_pages_as_the_nav_groups_them():
    expected = []
    for group in yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]:
        [(title, pages)] = group.items()
        expected += [title, *pages]
    first_cells = re.findall(r"^\| (?:\*\*|\[.*\]\(docs/)([\w.-]+)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert first_cells == expected
