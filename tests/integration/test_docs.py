"""The manual's examples run, its links resolve, and it lists the whole API."""

import inspect
import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
from forked import call_in_process

import milmd_dask as md
from milmd_dask.cli import milmd

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(python|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def convert_to_python(language, code):
    """Return the example as Python. Commands run in the same process, which saves their start-up time."""
    if language == "python":
        return code
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    assert all(command[0] == "milmd" for command in commands if command)
    calls = (f"milmd_dask.cli.main({command[1:]})" for command in commands if command)
    return "\n".join(["import milmd_dask.cli", *calls])


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")


@parametrize_pages([page for page in MANUAL if EXAMPLE.search(page.read_text())])
def test_manual_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(convert_to_python(*example) for example in EXAMPLE.findall(page.read_text())))
    call_in_process(run_script, script)  # raises at an example's error


@parametrize_pages([*MANUAL, *sorted(ROOT.glob("deploy/**/*.md"))])
def test_manual_links_resolve_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_api_reference_lists_every_public_name_and_command():
    reference = (ROOT / "docs" / "api.md").read_text()
    expected = [*(f"`{name}" for name in md.__all__), *(f"`milmd {name}" for name in milmd.commands)]
    assert [name for name in expected if name not in reference and name != "`__version__"] == []


@pytest.mark.parametrize("name", [name for name in md.__all__ if name != "__version__"])
def test_public_signature_annotations_evaluate(name):
    """Editors evaluate annotations, which fails for names imported only under TYPE_CHECKING."""
    public = getattr(md, name)
    members = inspect.getmembers(public) if inspect.isclass(public) else [(name, public)]
    for key, member in members:
        is_defined_in_package = callable(member) and str(getattr(member, "__module__", "")).startswith(
            "milmd_dask"
        )
        if is_defined_in_package and not key.startswith("_"):
            assert inspect.signature(member).return_annotation is not inspect.Signature.empty
