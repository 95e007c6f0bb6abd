"""`clawfleet config`."""

import json
from typing import Annotated, Any

from typer import Argument

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson


@config_flags("release")
def config(
    profile: Annotated[str, Argument(help="A profile's name or path.")] = "paper_fullval_v1",
    as_json: AsJson = True,
    **flags: Any,
) -> None:
    """Check one of the release's profiles, and print it as JSON."""
    from clawfleet.engine.release.profile import load_profile, profile_path
    from clawfleet.engine.release.root import find_release
    from clawfleet.engine.userfiles import read_object

    path = profile_path(find_release(flags["release"]), profile)
    load_profile(path)
    print(json.dumps(read_object(path, "profile"), indent=2))
