"""`spcore new-plugin`: fills in the files of `templates/`."""

import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from spcore._version import __version__
from spcore.cli.options import Json
from spcore.cli.output import explained, guarding_stdout, print_json, say
from spcore.errors import SpcoreError
from spcore.host.registry import ALLOW_LIST, get_registry

_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The plugin is called spcore-NAME.")],
    model_type: Annotated[str | None, typer.Option(metavar="TYPE", help="Write a family for this model type.")] = None,
    backend: Annotated[bool, typer.Option("--backend", help="Write a kernel plugin instead.")] = False,
    as_json: Json = False,
) -> None:
    """Start a plugin for a model family or a kernel.

    It writes spcore-NAME/ in the current folder: an installable package with a test and a README.
    """
    family = model_type is not None
    if (family and backend) or not (family or backend):
        raise SpcoreError("Pass either --model-type TYPE, for a model family, or --backend, for a kernel.")
    with guarding_stdout():
        entry = _entry_name(name)
        if model_type is None:
            contents = _backend_files(entry)
            notes: list[str] = []
        else:
            contents, notes = _family_files(entry, model_type)

    folder = Path(f"spcore-{entry}")
    with explained(f"Cannot write {folder}", "Run the command in a folder that you can write to."):
        for path, content in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(content, encoding="utf-8")

    if as_json:
        print_json({"name": folder.name, "folder": str(folder.resolve()), "files": sorted(contents), "notes": notes})
        return
    say(f"Wrote {folder}/")
    for path in sorted(contents):
        say(f"  {path}")
    for note in notes:
        say(f"Note: {note}")
    say(f"\nInstall and test it:\n  pip install pytest -e ./{folder}\n  pytest {folder}")


def _entry_name(name: str) -> str:
    """The name of the plugin's entry point, which must be free: `My_Chip` and `spcore-my-chip` give `my-chip`."""
    entry = re.sub(r"[_.]", "-", name.lower()).removeprefix("spcore-")
    if not _NAME.fullmatch(entry):
        raise SpcoreError(f"{name!r} cannot name a package. Use letters and digits, with single hyphens between words.")
    if Path(f"spcore-{entry}").exists():
        raise SpcoreError(f"spcore-{entry} already exists in this folder. Remove it, or choose another name.")
    owner = _owner_of(entry)
    if owner is not None:
        raise SpcoreError(f"The name {entry!r} belongs to {owner}. Choose another.")
    return entry


def _owner_of(entry: str) -> str | None:
    for plugin in get_registry().plugins:
        is_installed = bool(plugin.version)  # one that a script has registered has no version
        if is_installed and (plugin.is_called(entry) or plugin.is_called(f"spcore-{entry}")):
            return f"{plugin.name} (unless {ALLOW_LIST} leaves it out)"
    return "the core's own kernel" if entry == "portable" else None


def _backend_files(entry: str) -> dict[str, str]:
    description = f"The {entry} attention kernel for spcore"
    return _package_files("backend", entry, description, "attention-kernel", ["__init__.py", "kernel.py"], {})


def _family_files(entry: str, model_type: str) -> tuple[dict[str, str], list[str]]:
    """The files, and notes on what is left for the author to do."""
    from spcore.cli.new_plugin.declaration import declare

    fields, notes = declare(model_type)
    description = f"{model_type} models for spcore"
    return _package_files("family", entry, description, model_type, ["__init__.py"], fields), notes


def _package_files(
    kind: str, entry: str, description: str, keyword: str, sources: list[str], own_fields: dict[str, str]
) -> dict[str, str]:
    """The content of each file, by its path in the plugin's folder.

    Args:
        kind: The folder of templates: "family" or "backend".
        entry: The name of the entry point.
        description: For the package's metadata.
        keyword: For the package's metadata, beside those that every plugin has.
        sources: The files of the Python package.
        own_fields: The values for this kind's templates, beside those that every plugin has.
    """
    module = f"spcore_{entry.replace('-', '_')}"
    fields = {
        "entry": entry,
        "module": module,
        "core": _core_requirement(),
        "description": json.dumps(description),  # a JSON string is a TOML string too
        "keyword": json.dumps(keyword),
        **own_fields,
    }
    contents = {
        "pyproject.toml": _render("pyproject.toml", fields),
        "README.md": _render(f"{kind}/README.md", fields),
        f"tests/test_{module}.py": _render(f"{kind}/test.py", fields),
        f"{module}/py.typed": "",
    }
    for source in sources:
        contents[f"{module}/{source}"] = _render(f"{kind}/{source}", fields)
    return contents


def _core_requirement() -> str:
    """This version of spcore, up to the next that may break plugins: the next minor one before 1.0."""
    major, minor = map(int, __version__.split(".")[:2])
    breaking = f"0.{minor + 1}" if major == 0 else f"{major + 1}"
    return f"spcore>={__version__},<{breaking}"


def _render(template: str, fields: dict[str, str]) -> str:
    text = files("spcore.cli.new_plugin").joinpath("templates", f"{template}.in").read_text(encoding="utf-8")
    return Template(text).substitute(fields)
