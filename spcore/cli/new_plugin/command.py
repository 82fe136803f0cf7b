"""`spcore new-plugin`."""

import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from spcore._version import __version__
from spcore.cli.output import Json, explained, guarding_stdout, print_json, say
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
    if backend == (model_type is not None):
        raise SpcoreError("Pass either --model-type TYPE, for a model family, or --backend, for a kernel.")
    with guarding_stdout():
        entry = _entry_name(name)
        folder, module = Path(f"spcore-{entry}"), f"spcore_{entry.replace('-', '_')}"
        fields = {"entry": entry, "module": module, "core": _core_requirement()}
        notes: list[str] = []
        if model_type is None:
            kind, description, sources = "backend", f"The {entry} attention kernel for spcore", ["kernel.py"]
        else:
            from spcore.cli.new_plugin.declaration import declare

            declared, notes = declare(model_type)
            fields |= {"model_type": model_type, **declared}
            kind, description, sources = "family", f"{model_type} models for spcore", []
    fields["description"] = json.dumps(description)
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": f"{kind}/README.md",
        **{f"{module}/{source}": f"{kind}/{source}" for source in ("__init__.py", *sources)},
        f"tests/test_{module}.py": f"{kind}/test.py",
    }
    contents = {path: _render(template, fields) for path, template in templates.items()} | {f"{module}/py.typed": ""}
    with explained(f"Cannot write {folder}", "Run the command in a folder that you can write to."):
        for path, content in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(content, encoding="utf-8")
    if as_json:
        print_json({"name": folder.name, "folder": str(folder.resolve()), "files": sorted(contents), "notes": notes})
        return
    say("\n".join([f"Wrote {folder}/", *(f"  {path}" for path in sorted(contents)), *(f"Note: {n}" for n in notes)]))
    say(f"\nInstall and test it:\n  pip install pytest -e ./{folder}\n  pytest {folder}")


def _entry_name(name: str) -> str:
    entry = re.sub(r"[_.]", "-", name.lower()).removeprefix("spcore-")
    if not _NAME.fullmatch(entry):
        raise SpcoreError(f"{name!r} cannot name a package. Use letters and digits, with single hyphens between words.")
    if Path(f"spcore-{entry}").exists():
        raise SpcoreError(f"spcore-{entry} already exists in this folder. Remove it, or choose another name.")
    taken = next((p for p in get_registry().plugins if p.is_called(entry) or p.is_called(f"spcore-{entry}")), None)
    if entry == "portable" or (taken is not None and taken.version):
        owner = "the core's own kernel" if taken is None else f"{taken.name} (unless {ALLOW_LIST} leaves it out)"
        raise SpcoreError(f"The name {entry!r} belongs to {owner}. Choose another.")
    return entry


def _core_requirement() -> str:
    major, minor = map(int, __version__.split(".")[:2])
    return f"spcore>={major}.{minor},<{f'{major + 1}' if major else f'0.{minor + 1}'}"


def _render(template: str, fields: dict[str, str]) -> str:
    text = files("spcore.cli.new_plugin").joinpath("templates", f"{template}.in").read_text(encoding="utf-8")
    return Template(text).substitute(fields)
