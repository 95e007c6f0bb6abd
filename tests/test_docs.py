"""The manual's links lead somewhere, and the command line accepts its commands."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from string import Template
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from clawfleet.bench import motion
from clawfleet.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/*.md")])
COMMAND_LINE = typer.main.get_command(app)
MARKDOWN = MarkdownIt().enable("table")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page: Path) -> set[str]:
    """The headings' ids, as GitHub makes them."""
    tokens = MARKDOWN.parse(page.read_text())
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def targets(page: Path) -> list[str]:
    parts = [part for token in MARKDOWN.parse(page.read_text()) for part in token.children or []]
    return [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]


def broken_links(page: Path) -> Iterator[str]:
    for target in targets(page):
        url = urlsplit(target)
        file = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and (not file.exists() or (url.fragment and unquote(url.fragment) not in anchors(file))):
            yield target


def commands(text: str) -> Iterator[list[str]]:
    """The arguments of each `clawfleet` in a shell block, with the block's own variables filled in."""
    for block in MARKDOWN.parse(text):
        if block.type != "fence" or block.info not in ("sh", "bash", "console"):
            continue
        variables = dict(re.findall(r'^(\w+)="(.*)"$', block.content, re.MULTILINE))
        for line in Template(block.content).safe_substitute(variables).replace("\\\n", " ").splitlines():
            for arguments in re.findall(r"(?:^|\s|bin/)clawfleet ([^&|;>]*)", re.sub(r"(^|\s)#.*", "", line)):
                yield shlex.split(arguments)


def parse(arguments: list[str]) -> None:
    """Raises what the command line would for wrong usage, and runs nothing."""
    command, context = COMMAND_LINE, None
    if arguments[:2] == ["bench", "motion"]:  # has a parser of its own
        motion._parse(arguments[2:])
        return
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        context = typer.Context(command, parent=context)
        _, command, arguments = command.resolve_command(context, arguments)
    try:
        command.make_context(command.name, arguments, parent=context)
    except typer.Exit as stop:  # --help or --version
        assert stop.exit_code == 0


@each_page
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@each_page
def test_commands_parse(page):
    for arguments in commands(page.read_text()):
        print("clawfleet", *arguments)  # names the culprit on a failure
        parse(arguments)


def test_every_page_and_picture_is_linked_from_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    linked = {(page.parent / urlsplit(target).path).resolve() for page in pages for target in targets(page)}
    assert {file.resolve() for file in ROOT.glob("docs/**/*.*")} - linked == set()


def test_a_missing_file_image_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `--b`, c\n[1](#a---b-c) [2](page.md#a) ![3](x.png) [4](https://example.org)\n\n|a|\n|-|\n|[5](y.md)|"
    )
    assert list(broken_links(page)) == ["page.md#a", "x.png", "y.md"]


def test_commands_are_found_wherever_a_shell_would_run_them():
    block = 'x="--seed 1"\n.venv/bin/clawfleet run $x \\\n  --serial  # clawfleet no\nsrun clawfleet node > log &'
    assert list(commands(f"```sh\n{block}\n```")) == [["run", "--seed", "1", "--serial"], ["node"]]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("rnu", "No such command"),
        ("run --output a --sede 1", "No such option"),
        ("react run --output a", "scenes"),
        ("bench world --seed x", "valid integer"),
    ],
)
def test_wrong_usage_is_found(line, complaint):
    with pytest.raises(Exception, match=complaint):
        parse(line.split())


def test_every_listed_fault_names_tests_that_exist():
    rows = [line for line in (ROOT / "tests/faults.md").read_text().splitlines() if line.startswith("| ")]
    for row in (row for row in rows if not row.endswith("| tests |")):
        named = re.findall(r"\[([^]]+)\]\(([^)]+\.py)\)", row)
        assert named, row
        for name, path in named:
            assert f"def test_{name.replace(' ', '_')}(" in (ROOT / "tests" / path).read_text(), name


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([a-z_]+/[a-z_/]+\.py)`", (ROOT / page).read_text())
    assert named
    assert [path for path in named if not (ROOT / "clawfleet" / path).exists() and not (ROOT / path).exists()] == []


def test_the_functions_that_lead_to_the_episode_loop_are_in_the_files_that_are_named():
    rows = re.findall(r"^\| \d \| `([\w.]+)` \| `([\w/]+)\.py`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert 0 < len(rows) <= 8
    for function, path in rows:
        module = f"clawfleet.{path.replace('/', '.')}"
        assert resolve_name(f"{module}:{function}").__module__ == module
