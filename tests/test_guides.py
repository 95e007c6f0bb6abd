"""Each guide works when a reader follows it from top to bottom.

A guide becomes one bash script, which runs in a new folder with copies of `configs/` and `examples/`.

- A block whose paragraph says "Save this as `NAME`" is written to that file.
- Any other `sh` or `python` block is run, and must succeed.
- A block after `<!-- needs: WHAT -->` is left out. `test_docs.py` still checks its flags.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from tests.data import ROOT
from tests.test_docs import MARKDOWN

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
MOCK_PORT = "8100"


def shell_commands(guide: str) -> Iterator[str]:
    """Shell code for each block of a guide that is to be saved or run."""
    before = ""
    for token in MARKDOWN.parse(guide):
        if token.type in ("inline", "html_block"):
            before = token.content
        elif token.type == "fence":
            saved = re.search(r"[Ss]ave\s+this\s+as\s+`(.+?)`", before)
            if re.search(r"<!-- needs: \S.*-->\s*$", before):
                pass
            elif saved:
                file = shlex.quote(saved[1])
                yield f'mkdir -p "$(dirname {file})"; printf %s {shlex.quote(token.content)} > {file}'
            elif token.info in ("sh", "bash"):
                yield token.content
            elif token.info == "python":
                yield f"python -c {shlex.quote(token.content)}"
            before = ""


def follow(guide: str, folder: Path) -> tuple[int, str]:
    """Runs a guide in `folder`, and returns its exit status and all that it printed. Ends its background jobs."""
    for name in "configs", "examples":
        shutil.copytree(ROOT / name, folder / name)
    # The simulated provider moves to a free port, so that guides can run side by side and beside a developer's own.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    config = folder / "configs/models/simulated.json"
    config.write_text(config.read_text().replace(MOCK_PORT, port))
    script = re.sub(rf"\b{MOCK_PORT}\b", port, "\n".join(shell_commands(guide)))
    script = script.replace("clawfleet serve-mock", f"clawfleet serve-mock --port {port}")

    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    log = folder / "guide.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-x", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return shell.wait(), log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_written(guide, tmp_path):
    text = guide.read_text()
    assert list(shell_commands(text)), "no block of this guide can be run"
    status, printed = follow(text, tmp_path)
    assert status == 0, printed[-5000:]


def test_blocks_are_saved_run_or_left_out_and_the_first_failure_ends_a_guide(tmp_path):
    guide = """
Save this as `my files/a.json`:

```json
{"text": "it's $HOME"}
```

```sh
copy=b.json
```

<!-- needs: a GPU -->
```sh
touch left-out
```

```sh
cp "my files/a.json" $copy
```

```python
print("read", open("b.json").read())
```

```sh
false | cat
touch too-late
```
"""
    status, printed = follow(guide, tmp_path)
    assert status == 1
    assert 'read {"text": "it\'s $HOME"}' in printed
    assert not (tmp_path / "left-out").exists() and not (tmp_path / "too-late").exists()
