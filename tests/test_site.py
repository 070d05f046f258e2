"""The manual as `make docs` builds it."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOADED = re.compile(r"<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=\"([^\"]*)")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def test_it_loads_nothing_from_another_host(site):
    pages = (path.read_text("utf-8") for path in site.rglob("*.html"))
    addresses = {address for page in pages for address in LOADED.findall(page)}
    assert any(address.endswith(".js") for address in addresses)
    assert [address for address in addresses if "//" in address] == []


@pytest.mark.parametrize(
    "term",
    ["replay buffer", "offline RL", "hyperparameter", "behaviour cloning", "domain randomisation"],
)
def test_a_search_for_the_usual_term_finds_more_than_the_glossary(site, term):
    entries = json.loads((site / "search/search_index.json").read_text("utf-8"))["docs"]
    found = [x["location"] for x in entries if term.lower() in (x["title"] + x["text"]).lower()]
    assert any(not location.startswith("glossary") for location in found)


def test_the_reference_has_every_public_name(site):
    page = (site / "api/index.html").read_text("utf-8")
    for name in ("", ".extending", ".sweep", ".analysis"):
        module = importlib.import_module(f"rl_lightning{name}")
        assert [x for x in module.__all__ if f'id="{module.__name__}.{x}"' not in page] == []
