"""MkDocs' hooks. Pages link to each other and to the code as they lie in the repository; this makes that a site."""

import importlib
import posixpath
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # MkDocs loads this file on its own

from harness import surface  # noqa: E402

# Pages from outside docs/, and their names in the site.
_OUTER_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "data/README.md": "data-folders.md",
}
_LINK = re.compile(r"(?<=\]\()(?!http)[^)#\s]+")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages from outside `docs/`, one for each file of code that is linked to, and the Python reference."""
    pages = {_source_of(file.src_uri) for file in files.documentation_pages()} | _OUTER_PAGES.keys()
    linked = {target for page in pages for target in _targets(page)}
    generated = {name: (ROOT / source).read_text("utf-8") for source, name in _OUTER_PAGES.items()}
    generated |= {_site_name(source): _listing(source) for source in linked if _site_name(source).startswith("code/")}
    generated |= {f"reference/{module}.md": _module_page(module) for module in surface.PUBLIC_MODULES}
    for name, text in generated.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_config(config: MkDocsConfig) -> MkDocsConfig:
    """List the public modules at the end of the navigation."""
    assert config.nav is not None
    config.nav.append({"Python reference": [{name: f"reference/{name}.md"} for name in surface.PUBLIC_MODULES]})
    return config


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link at the name that its target has in the site."""
    name = page.file.src_uri
    if name.startswith("code/"):
        return markdown

    def relink(link: re.Match[str]) -> str:
        target = _site_name(_resolve(_source_of(name), link[0]))
        return posixpath.relpath(target, posixpath.dirname(name) or ".")

    return _LINK.sub(relink, markdown)


def _source_of(name: str) -> str:
    """A page's path in the repository."""
    sources = {site_name: source for source, site_name in _OUTER_PAGES.items()}
    return sources.get(name, f"docs/{name}")


def _site_name(source: str) -> str:
    if source.startswith("docs/"):
        return source.removeprefix("docs/")
    return _OUTER_PAGES.get(source, f"code/{source.replace('.', '_')}.md")


def _resolve(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _targets(page: str) -> list[str]:
    return [_resolve(page, link) for link in _LINK.findall((ROOT / page).read_text("utf-8"))]


def _listing(source: str) -> str:
    path = ROOT / source
    language = _LANGUAGES.get(path.suffix, "text")
    return f"# {source}\n\n`````{language}\n{path.read_text('utf-8')}\n`````\n"


def _module_page(module: str) -> str:
    """mkdocstrings fills in each name from its docstring."""
    parts = [f"# {module}\n", f"{importlib.import_module(module).__doc__}\n"]
    for name, thing in surface.public_names(module).items():
        if getattr(thing, "__module__", "").startswith("pcdet.") and hasattr(thing, "__qualname__"):
            parts.append(f"::: {thing.__module__}.{thing.__qualname__}\n")
        else:
            parts.append(f"::: {module}.{name}\n    options: {{members: false}}\n")
    return "\n".join(parts)
