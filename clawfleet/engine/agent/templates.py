"""A user's own prompts (`--prompts DIR`): a folder of Jinja templates, each replacing one built-in text."""

import hashlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from jinja2 import DictLoader, Environment, StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.prompts import Route, Wording, input_json
from clawfleet.errors import InputError
from clawfleet.utils.validation import MAX_BYTES, read_text

_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")  # only .jinja is read; the others are reported as misnamed
_PLANNER = ("goal", "step", "history", "image_note", "mid_level_goal", "input_json", "builtin")
_VERIFIER = ("goal", "route", "proposed_action", "additional_info", "recent_actions", "input_json", "builtin")
_VARIABLES = {"goal": ("target", "sit", "builtin"), "planner": _PLANNER, "verifier": _VERIFIER}
_VARIABLES |= {f"verifier_{route}": _VERIFIER for route in get_args(Route)}


@dataclass(frozen=True)
class Templates:
    """The templates' text, so that episode hosts need no files. Errors raise `InputError` with the file and line."""

    folder: Path
    sources: tuple[tuple[str, str], ...]  # file name and text

    def goal(self, category: str, sit: bool, builtin: str) -> str:
        return self._render(["goal"], builtin, target=category.replace("_", " "), sit=sit).strip()

    def wording(self, builtin: Wording, mid_level_goal: bool) -> Wording:
        def planner_prompt(inputs: dict[str, Any]) -> str:
            return self._render(
                ["planner"],
                builtin.planner_prompt(inputs),
                goal=inputs["goal"],
                step=inputs["current_step"],
                history=inputs["history"],
                image_note=inputs["current_ego_view_image"],
                mid_level_goal=mid_level_goal,
                input_json=input_json(inputs),
            )

        def verifier_prompt(route: Route, proposed: Action, inputs: dict[str, Any]) -> str:
            return self._render(
                [f"verifier_{route}", "verifier"],
                builtin.verifier_prompt(route, proposed, inputs),
                goal=inputs["goal"],
                route=route,
                proposed_action=proposed.action_name,
                additional_info=inputs.get("additional_info", {}),
                recent_actions=inputs.get("recent_actions", ""),
                input_json=input_json(inputs),
            )

        return replace(builtin, planner_prompt=planner_prompt, verifier_prompt=verifier_prompt)

    def digest(self) -> str:
        return hashlib.sha256(ascii(self.sources).encode()).hexdigest()

    @property
    def _texts(self) -> dict[str, str]:
        return dict(self.sources)

    def _render(self, stems: list[str], builtin: str, **variables: Any) -> str:
        """Renders the first of `stems` that the folder has, or returns `builtin` if it has none."""
        name = next((name for stem in stems if (name := f"{stem}.jinja") in self._texts), None)
        if name is None:
            return builtin
        with self._errors_located(name):
            text = _environment(self).get_template(name).render(builtin=builtin, **variables)
        if not text.strip():
            raise InputError(f"prompts {self.folder / name}: gives an empty text")
        return text

    def _check(self, name: str, known: tuple[str, ...]) -> None:
        """Reports unknown variables and missing includes, even in branches that no sample input reaches."""
        environment = _environment(self)
        with self._errors_located(name):
            tree = environment.parse(self._texts[name])
            unknown = meta.find_undeclared_variables(tree) - {*known, *environment.globals}
        for include in tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)):
            part = include.template  # type: ignore[attr-defined]
            if isinstance(part, nodes.Const) and part.value not in self._texts:
                cause = f"there is no {part.value!r}; a part is a file _NAME.jinja in the same folder"
                raise InputError(f"prompts {self.folder / name}, line {include.lineno}: {cause}")
        unknown -= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "store"}  # set within an `if`
        for node in tree.find_all(nodes.Name):
            if node.name in unknown and known:
                cause = f"{node.name!r} is not a variable here; there are {', '.join(known)}"
                raise InputError(f"prompts {self.folder / name}, line {node.lineno}: {cause}")

    @contextmanager
    def _errors_located(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template can divide by zero, say
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self._texts]
            name, line = (frames[-1].filename, frames[-1].lineno) if frames else (name, 1)
            cause = str(error)
            if isinstance(error, TemplateSyntaxError):
                line, cause = error.lineno, str(error.message)
            raise InputError(f"prompts {self.folder / name}, line {line}: {' '.join(cause.split())}") from None


def read_templates(folder: Path) -> Templates:
    if not folder.is_dir():
        raise InputError(f"--prompts: expected builtin or release, or a folder of templates, found {str(folder)!r}")
    names = [f"{stem}.jinja" for stem in _VARIABLES]
    sources = {}
    for path in sorted(folder.glob("[!.]*")):
        stem = path.name.partition(".")[0].lower()
        if path.name in names or (path.name.startswith("_") and path.suffix == ".jinja"):
            sources[path.name] = read_text(path, "prompts", MAX_BYTES)
        elif path.suffix == ".jinja" or (stem in _VARIABLES and path.suffix in _SUFFIXES):
            raise InputError(f"prompts {path}: expected {', '.join(names)}, or _NAME.jinja for a part to include")
    if not sources.keys() & names:
        raise InputError(f"prompts {folder}: holds none of {', '.join(names)}")
    templates = Templates(folder, tuple(sources.items()))
    for name in sources:
        templates._check(name, _VARIABLES.get(name.removesuffix(".jinja"), ()))  # a part uses its includer's variables
    return templates


class _TemplateLoader(DictLoader):
    def get_source(self, environment: Environment, template: str) -> Any:
        """Gives the template's name as its file name, so that tracebacks show it."""
        return super().get_source(environment, template)[0], template, None


@cache
def _environment(templates: Templates) -> Environment:
    # Immutable, because `history` holds the agent's own rows, which a template must not change.
    return ImmutableSandboxedEnvironment(
        loader=_TemplateLoader(templates._texts),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
