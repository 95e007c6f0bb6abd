"""Downloading the gated supplement from Hugging Face."""

import errno
import logging
from collections.abc import Iterator
from pathlib import Path

from clawfleet.engine.release.modifications import HubFile
from clawfleet.errors import InputError


def download(file: HubFile) -> Path:
    """The file's place in the Hugging Face cache. The library finds the user's token and endpoint."""
    from huggingface_hub import hf_hub_download

    # The library's errors and warnings can quote a request's headers or a signed URL, so none of their text is shown.
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        return Path(hf_hub_download(file.repo_id, file.filename, repo_type=file.repo_type)).resolve()
    except Exception as error:  # its HTTP client, and so its errors' types, change from version to version
        advice = f"{_explain(error)}; or give a copy with --supplement"
        raise InputError(f"cannot download {file.filename} from {file.repo_id}: {advice}") from None
    finally:
        logger.setLevel(level)


def _explain(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    chain = list(_causes(error))  # a refusal or an outage may come wrapped as "not in the cache"
    responses = [response for link in chain if (response := getattr(link, "response", None)) is not None]
    if responses:
        return _explain_status(responses[0].status_code, responses[0].headers.get("X-Error-Code") == "GatedRepo")
    if any(isinstance(link, errors.OfflineModeIsEnabled) for link in chain):
        return "offline mode is on and the file is not cached; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"{error.filename or constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME to a writable folder with room"
        )
    if isinstance(error, UnicodeError):
        return "the token has characters that no token has; check HF_TOKEN, or run `hf auth login` again"
    return f"no usable reply from the hub ({type(chain[-1]).__name__}); check the network, any proxy and HF_ENDPOINT"


def _explain_status(status: int, gated: bool) -> str:
    request, log_in = "request access on its Hugging Face page", "run `hf auth login` or set HF_TOKEN"
    if status == 401:
        if gated:
            return f"it is gated and you are not logged in (HTTP 401); {request}, then {log_in}"
        return f"the token is missing, wrong or expired (HTTP 401); {log_in}"
    if status == 403:
        if gated:
            return f"it is gated and your account has no access yet (HTTP 403); {request} and wait for approval"
        return "the token may not read it (HTTP 403); use one with read access to gated repositories"
    if status == 404:
        return f"the hub has no such file for this account (HTTP 404); check hf in supplement.json, and {log_in}"
    return f"the hub answered HTTP {status}; try again later"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
