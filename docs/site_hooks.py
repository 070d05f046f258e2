"""MkDocs hooks, which add the API reference and the repository's files that pages link to."""

import importlib
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINK_TO_REPOSITORY = re.compile(r"\]\(\.\./([^)#]+)")
PUBLIC_NAMES = re.compile(r"^<!-- public names of ([\w.]+) -->$", re.MULTILINE)
LANGUAGES = {".py": "python", ".yaml": "yaml", ".txt": "text"}
# Of these classes, the manual promises only some methods. The others are the engine's.
MEMBERS = {
    "Policy": ["act", "act_batch", "reset"],
    "OnPolicy": ["build", "predict", "total_loss"],
    "OffPolicy": ["build", "bellman_loss"],
    "ContinuousControl": ["build", "encoded"],
}


def _place_of(path: str) -> str:
    """Return where a file of the repository goes in the site. Text becomes a page."""
    return f"repository/{path}.md" if Path(path).suffix in LANGUAGES else f"repository/{path}"


def _content_of(path: str) -> str:
    text = (ROOT / path).read_text("utf-8")
    if language := LANGUAGES.get(Path(path).suffix):
        return f"# {path}\n\n````{language}\n{text}````\n"
    return text.replace("](docs/", "](../")


def _reference_of(module_name: str) -> str:
    """Return a directive of mkdocstrings for each name in the module's `__all__`."""
    module, directives = importlib.import_module(module_name), []
    for name in sorted(module.__all__, key=str.lower):
        options: dict[str, Any] = {"heading_level": 3}
        if name in MEMBERS:
            options["members"] = MEMBERS[name]
        directives.append(f"::: {module_name}.{name}\n    options: {options}\n")
    return "\n".join(directives)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add each file that a page links to outside `docs/`."""
    texts = [page.content_string for page in files.documentation_pages()]
    for path in sorted({path for text in texts for path in LINK_TO_REPOSITORY.findall(text)}):
        files.append(File.generated(config, _place_of(path), content=_content_of(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point those links to their copies, and fill in the API reference."""
    if page.file.src_uri.startswith("repository/"):
        return markdown
    markdown = LINK_TO_REPOSITORY.sub(lambda link: f"]({_place_of(link[1])}", markdown)
    return PUBLIC_NAMES.sub(lambda marker: _reference_of(marker[1]), markdown)
