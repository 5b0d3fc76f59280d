"""Stale docs fail the build."""

import re

import pytest
from click.testing import CliRunner

from sessions.cli import main
from sessions.params.sampling import ChatFields
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_are_those_of_the_real_help():
    shown = CliRunner().invoke(main, ["serve", "--help"], prog_name="sessions", terminal_width=100)
    page = (ROOT / "docs/configuration.md").read_text()
    assert f"```text\n{shown.output}```" in page, f"docs/configuration.md needs:\n{shown.output}"


def test_every_generation_field_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ChatFields.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
