"""`clawfleet react`: the commands `demo`, `generate`, `run`, `act` and `check`."""

import json
import time
from collections import Counter
from dataclasses import fields
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from clawfleet.cli.flags import Serial, config_flags, not_nan
from clawfleet.cli.help import GroupedFlags
from clawfleet.cli.output import AsJson, ProgressMeter, print_fields, say
from clawfleet.cli.run import DEMO_PROVIDER, DryRun, Estimate, Pilot, evaluate_config, report_demo, run_demo
from clawfleet.engine.tasks.config import TaskConfig
from clawfleet.errors import InputError
from clawfleet.react.config import ReactConfig
from clawfleet.utils.files import require_folder
from clawfleet.utils.validation import read_object, user_path

if TYPE_CHECKING:
    from clawfleet.react.spec import SceneSet, SetRecipe


app = Typer(
    help="Run ReactHuman, the second task. A model reacts to something that falls, slides or flies.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def demo(
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder.  [default: outputs/react-demo-DATE-TIME]")
    ] = None,
    count: Annotated[int, Option(min=1, max=10_000, help="How many scenes; they cycle through the 17 families.")] = 17,
    serial: Serial = False,
    as_json: AsJson = False,
) -> None:
    """Generate a few scenes, score and act out both baselines and a simulated model, and write their report."""
    from clawfleet.mock.server import simulated_model
    from clawfleet.react.spec import BASELINES, SetRecipe

    output = user_path(output or time.strftime("outputs/react-demo-%Y%m%d-%H%M%S"))
    if (output / "simulated").exists():
        raise InputError(f"output {output}: already holds a demo; choose another folder")
    scenes = _generate_with_progress(SetRecipe(count=count), output / "scenes", serial)
    config = partial(ReactConfig, scenes=scenes.path, execute=True, serial=serial)
    with simulated_model(DEMO_PROVIDER, model="guesser") as model:
        simulated = config(output=output / "simulated", model_config=model, views="all")
        results = run_demo([simulated, *(config(output=output / agent, agent=agent) for agent in BASELINES)])
    report_demo(results, [result.output for result in results], output, as_json)


@app.command()
def generate(
    output: Annotated[Path, Option(metavar="DIR", help="The set's folder. A partial or smaller one is continued.")],
    count: Annotated[int, Option(help="How many scenes; they cycle through the families.")] = 306,
    seed: Annotated[int, Option(help="The seed that determines every scene.")] = 0,
    disguised_share: Annotated[
        float, Option(help="The chance that a scene's object is not what it looks like.")
    ] = 0.15,
    width: Annotated[int, Option(help="A frame's width in pixels; frames are 16:9.")] = 640,
    family: Annotated[list[str] | None, Option(metavar="NAME", help="Only this family; may be repeated.")] = None,
    object_name: Annotated[str | None, Option("--object", help="This object in every scene.")] = None,
    room: Annotated[str | None, Option(help="This room in every scene.")] = None,
    describe: Annotated[
        str | None, Option(metavar="SENTENCE", help="A model picks the family, object and room for it.")
    ] = None,
    model_config: Annotated[Path | None, Option(metavar="FILE", help="The model that --describe asks.")] = None,
    serial: Serial = False,
    as_json: AsJson = False,
) -> None:
    """Simulate and render a set of ReactHuman scenes."""
    from pydantic import ValidationError

    from clawfleet.analysis.react import ACTION_NAMES
    from clawfleet.react.scenes.generate import check_recipe, recipe_fields
    from clawfleet.react.spec import ACTIONS, SetRecipe
    from clawfleet.utils.strict_model import describe_error

    given = {"count": count, "seed": seed, "disguised_share": disguised_share, "width": width}
    try:
        recipe = SetRecipe.model_validate(given | recipe_fields(family or (), object_name, room))
        check_recipe(recipe)
    except (ValidationError, InputError) as error:
        problem = describe_error(error, SetRecipe) if isinstance(error, ValidationError) else str(error)
        key, _, cause = problem.partition(": ")
        flag = "family" if key.startswith("families") else key.replace("_", "-")
        raise InputError(f"--{flag}: {cause}") from None
    if describe is not None or model_config:
        if describe is None or not model_config or family or object_name or room:
            raise InputError(
                "--describe and --model-config: go together, and take the place of --family, --object and --room"
            )
        recipe = _ask_for_recipe(recipe, describe, model_config, output)
    scenes = _generate_with_progress(recipe, output, serial)
    totals: Counter[str] = Counter()
    for spec in scenes.specs():
        totals.update({spec.ground_truth.correct_action: 1, "disguised": spec.object.disguised})
    counts = {name if as_json else ACTION_NAMES.get(name, name): int(totals[name]) for name in (*ACTIONS, "disguised")}
    print_fields({"output": str(scenes.path), "scenes": recipe.count, **counts}, as_json)


def _ask_for_recipe(recipe: "SetRecipe", sentence: str, model_config: Path, output: Path) -> "SetRecipe":
    from clawfleet.driver.model_servers import running_server
    from clawfleet.driver.rate_limiter import RateLimiter
    from clawfleet.engine.vlm.config import load_model_config
    from clawfleet.engine.vlm.faults import Fault
    from clawfleet.react.scenes.generate import recipe_from_sentence, stored_recipe

    model = load_model_config(user_path(model_config))
    log = Path(mkdtemp(prefix="clawfleet-") if model.serve else "", "server.log")  # kept, since an error names it
    try:
        with running_server(model, log) as model:
            recipe = recipe_from_sentence(recipe, sentence, model, RateLimiter(model), stored_recipe(output))
    except Fault as fault:
        say(f"error: {fault}")
        raise Exit(1) from None
    say(f"chosen: {recipe.families[0]}, {recipe.object}, {recipe.room}")
    return recipe


def _generate_with_progress(recipe: "SetRecipe", output: Path, serial: bool) -> "SceneSet":
    from clawfleet.react.scenes.generate import generate_set
    from clawfleet.utils.pool import WorkerDied

    try:
        with ProgressMeter("scenes") as progress:
            return generate_set(recipe, output, serial=serial, progress=progress)
    except (WorkerDied, KeyboardInterrupt) as error:
        say(f"{str(error) or 'interrupted'}; the same command continues the set")
        raise Exit(1 if isinstance(error, WorkerDied) else 130) from None


@app.command(cls=GroupedFlags)
@config_flags(
    *(each.name for each in fields(TaskConfig) if each.name not in ("output", "seed", "offset", "limit", "concurrency"))
)
def run(
    scenes: Annotated[Path, Option(metavar="DIR", help="A set from `clawfleet react generate`.")],
    output: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    agent: Annotated[str, Option(help="model, always-dodge or oracle.")] = ReactConfig.agent,
    views: Annotated[str, Option(help="all, or some of observer,closeup,overhead. Five frames each.")] = "observer",
    prompt: Annotated[Path | None, Option(metavar="FILE", help="A text in place of our prompt.")] = None,
    rule: Annotated[Path | None, Option(metavar="FILE", help="Python with classify(plan), in place of ours.")] = None,
    keywords: Annotated[Path | None, Option(metavar="FILE", help="TOML in place of our intent keywords.")] = None,
    execute: Annotated[bool, Option("--execute", help="Also have the humanoid act each plan out.")] = False,
    video: Annotated[bool, Option("--video", help="Act each plan out, and film it.")] = False,
    batch: Annotated[bool, Option("--batch", help="Use the provider's batch API: half price, up to a day.")] = False,
    offset: Annotated[int, Option(help="Skip this many scenes.")] = 0,
    limit: Annotated[int, Option(help="Then keep this many; 0 is all.")] = 0,
    seed: Annotated[int, Option(help="A repeat's number. The cache keeps seeds apart; `compare` pools them.")] = 0,
    concurrency: Annotated[int | None, Option(help="Scenes at once.  [default: 64]")] = None,
    estimate: Estimate = False,
    pilot: Pilot = 0,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Show a model 0.6 s of each scene, ask once for its plan, and score that beside two baselines.

    The prompt, rule, keywords and scenes are our own choices, so the scores are not comparable with the paper's.
    """
    flags |= {"views": views, "prompt": prompt, "rule": rule, "keywords": keywords, "agent": agent}
    flags |= {"offset": offset, "limit": limit, "seed": seed, "concurrency": concurrency}
    config = ReactConfig(output=output, scenes=scenes, execute=execute, video=video, batch=batch, **flags)
    evaluate_config(config, dry_run, as_json, estimate, pilot)


@app.command()
def act(
    scene: Annotated[Path, Argument(metavar="DIR", help="A scene's folder, inside a set.")],
    plan: Annotated[Path | None, Option(metavar="FILE", help="A plan, as JSON.  [default: the oracle's]")] = None,
    video: Annotated[Path | None, Option(metavar="FILE", help="Write an MP4 there.")] = None,
    as_json: AsJson = False,
) -> None:
    """Have the humanoid act out one plan in one scene."""
    from clawfleet.analysis.react import ACTION_NAMES
    from clawfleet.react.act.execute import execute
    from clawfleet.react.plan import Unparseable, parse_plan
    from clawfleet.react.scoring import oracle_plan
    from clawfleet.react.spec import read_spec

    folder = require_folder(user_path(scene), "scene").resolve()
    if (folder / "set.json").is_file():
        raise InputError(f"scene {scene}: is a whole set; name one of its scenes, or use `clawfleet react check`")
    spec = read_spec(folder)
    try:
        parsed = parse_plan(json.dumps(read_object(user_path(plan), "plan"))) if plan else oracle_plan(spec)
    except Unparseable as error:
        raise InputError(f"plan {plan}: {error}") from None
    video = user_path(video) if video else None
    if video and (video.suffix.lower() != ".mp4" or video.is_dir()):
        raise InputError(f"--video: expected the name of an .mp4 file, found {video}")
    result = execute(folder, parsed, video)
    label = spec.ground_truth.correct_action
    shown = {"label": label if as_json else ACTION_NAMES[label], **result.model_dump(exclude_none=not as_json)}
    print_fields(shown, as_json)


@app.command()
def check(
    scenes: Annotated[Path, Argument(metavar="DIR", help="A set made by `react generate`.")],
    at_least: Annotated[
        float, Option(min=0, max=100, callback=not_nan, help="The success rate that each label needs, in percent.")
    ] = 80,
    serial: Serial = False,
    as_json: AsJson = False,
) -> None:
    """Measure how often the oracle really catches and dodges, beside two controls. Exits with 1 if it falls short."""
    from clawfleet.react.act.check import check_set, format_report, shortfalls
    from clawfleet.react.spec import read_set

    found = read_set(scenes)
    with ProgressMeter("scenes") as progress:
        report = check_set(found, serial=serial, progress=progress)
    short = shortfalls(report, at_least)
    print(json.dumps({"passed": not short, **report}, indent=2) if as_json else format_report(report))
    if short:
        say(f"the oracle succeeded in under {at_least:g}% of the scenes of {' and '.join(short)}")
        raise Exit(1)
