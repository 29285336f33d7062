"""What mkdocs.yml cannot say: pages from outside docs/, and which parts of the source the reference shows."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).resolve().parents[1]


def on_files(files, config):
    """Adds the pages of the repository's root, and a page for each script. README.md becomes the home page."""
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md"):
        files.append(File.generated(config, name, abs_src_path=ROOT / name))
    files.append(File.generated(config, "LICENSE.txt", abs_src_path=ROOT / "LICENSE"))
    for path in ROOT.glob("examples/*.ipynb"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=path))
    for path in ROOT.glob("examples/*.py"):
        page = f"---\nsearch: {{exclude: true}}\n---\n# {path.name}\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository. On the site, its root and docs/ are one folder."""
    if "/" not in page.file.src_uri:
        markdown = re.sub(r"\]\((docs/|\.\./)", "](", markdown)
    markdown = re.sub(r"\]\((examples/\w+)\.py\)", r"](\1.md)", markdown)
    return markdown.replace("](LICENSE)", "](LICENSE.txt)")


class PublicView(griffe.Extension):
    """Hides internal members and private base classes, and has doctests shown as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
        if obj.docstring.value.startswith("Internal."):
            obj.docstring = None  # Members without a docstring are left out.

    def on_package(self, *, pkg, **_):
        public_names = {name for module in pkg.exports if module.islower() for name in pkg[module].exports}
        for cls in classes_of(pkg):
            for name in [name for name in cls.members if name[0].isupper() and name in public_names]:
                del cls.members[name]  # `OuterLoop.EvalSpec` would hide `EvalSpec` from the links in signatures.
            while private := [base for base in cls.resolved_bases if base.name not in public_names]:
                absorb(cls, private[0])


def classes_of(module):
    for member in module.members.values():
        if member.is_alias:
            continue
        if member.is_class:
            yield member
        elif member.is_module:
            yield from classes_of(member)


def absorb(cls, base):
    """Gives a class the members and the bases of one of its bases, in place of that base."""
    for name, member in base.members.items():
        cls.members.setdefault(name, griffe.Alias(name, member, parent=cls))
    position = [each.canonical_name for each in cls.bases].index(base.name)
    cls.bases[position : position + 1] = base.bases
