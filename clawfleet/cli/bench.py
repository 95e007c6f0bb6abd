"""`clawfleet bench`."""

import typer

from clawfleet.cli import (
    bench_endpoint,
    bench_engine,
    bench_plan,
    bench_reliability,
    bench_skills,
    bench_statistics,
    bench_sweep,
    bench_world,
)

app = typer.Typer(help="Benchmarks.", no_args_is_help=True, rich_markup_mode=None)
app.command()(bench_skills.skills)
app.command()(bench_world.world)
app.command()(bench_engine.engine)
app.command()(bench_engine.driver)
app.command()(bench_endpoint.endpoint)
app.command()(bench_plan.plan)
app.command()(bench_sweep.sweep)
app.command()(bench_reliability.chaos)
app.command()(bench_reliability.soak)
app.command()(bench_statistics.intervals)
app.command()(bench_statistics.stopping)


# The benchmark has a parser of its own, since it also runs where only torch and numpy are installed.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def motion(context: typer.Context) -> None:
    """Chunks a second of the batched solver against the plain one."""
    from clawfleet.bench.motion import main

    raise typer.Exit(main(context.args))
