"""Every link of the manual leads somewhere, and every page can be found."""

import re

import pytest

from tests.docs.pages import ALL_PAGES, Page, page, pages_in
from tests.support import ROOT


@pytest.mark.parametrize("source", ALL_PAGES, ids=str)
def test_each_link_leads_to_a_file_and_a_heading(source):
    for file, anchor in source.links:
        assert file.exists()
        if anchor:
            assert anchor in Page(file).anchors, file


def test_the_index_lists_every_page():
    index = page("README.md")
    listed = {file for file, _ in index.links}
    assert {each.path for each in pages_in(".")} - listed == {index.path}


def test_the_guide_links_to_every_example():
    linked = {file for each in pages_in("guide") for file, _ in each.links}
    assert set(ROOT.glob("dags/example_*.py")) - linked == set()


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "docker-compose.yaml", *ROOT.glob("airflow_delay_provider/**/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
