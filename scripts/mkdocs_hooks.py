"""Gives the manual's site the repository's layout, so that the same links work in both.

MkDocs only sees docs/, but pages also link to the README, to examples and to source files. So the
pages move to docs/ within the site, and whatever they link to is added at its own path.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
LINK_PATH = re.compile(r"\]\(([^)#\s]+)")


def linked_paths(page: Path) -> Iterator[Path]:
    """Those that exist in the repository. MkDocs reports the others."""
    for target in LINK_PATH.findall(page.read_text(encoding="utf-8")):
        path = (page.parent / target).resolve()
        if path.is_relative_to(ROOT) and path.exists():
            yield path


def folder_listing(folder: Path, config: MkDocsConfig) -> File:
    name = folder.relative_to(ROOT).as_posix()
    entries = sorted(path.name for path in folder.iterdir() if path.name != "__pycache__")
    content = "\n".join([f"# {name}/", "", *(f"- `{entry}`" for entry in entries)])
    inclusion = InclusionLevel.NOT_IN_NAV
    return File.generated(config, f"{name}/index.md", content=content, inclusion=inclusion)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {*ROOT.glob("*.md"), *Path(config.docs_dir).rglob("*.md")}
    paths = pages | {path for page in pages for path in linked_paths(page)}
    site = [file for file in files if file.src_dir != config.docs_dir]  # The theme's files.
    for path in sorted(paths):
        if path.is_file():
            name = path.relative_to(ROOT).as_posix()
            file = File(name, str(ROOT), config.site_dir, config.use_directory_urls)
            file.inclusion = InclusionLevel.INCLUDED  # Even in a hidden folder, such as .ci/.
            site.append(file)
        elif path / "index.md" not in pages:
            site.append(folder_listing(path, config))
    return Files(site)
