"""Takes up the batches that a run's earlier launches left."""

from pathlib import Path

from clawfleet.engine.store.batches import read_batches
from clawfleet.engine.vlm.batch.api import batch_api
from clawfleet.engine.vlm.checks import flaw_of
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.errors import InputError
from clawfleet.runs.batches.batches import Batches
from clawfleet.runs.till import Till


def open_batches(till: Till, model: ModelConfig | None, output: Path, folder: Path) -> Batches | None:
    """None unless the model's calls go in batches. Either way, the till gets the replies that have come.

    `folder` is the path by which `output` is written.
    """
    pending = []
    for batch in read_batches(output) if model else ():
        assert model
        where = f"batch {batch.path(output)}"
        batch.model = public_identity(batch.model, model.secrets)
        if batch.model != model.identity():
            if batch.replies is not None:  # none of them was scored, or the config could not have been mended
                continue
            raise InputError(f"{where}: model: it was submitted with other settings; give another output folder")
        if batch.replies is not None:
            # A flawed reply that no journal holds has not passed its check, and may be a broken set-up's.
            till.collected |= {key: reply for key, reply in batch.replies.items() if not flaw_of(model, reply)}
            continue
        if not model.batch:
            raise InputError(f"{where}: it is pending; resume with --batch, or its requests would be paid for twice")
        api = batch_api(model.backend)(model)
        batch.address = api.transport.endpoints[0].public(batch.address)
        if batch.address != api.address:
            raise InputError(f"{where}: address: it is pending at {batch.address}; resume with that base URL")
        pending.append(batch)
    return Batches(till, model, folder, pending) if model and model.batch else None
