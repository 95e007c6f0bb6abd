"""Headless Chromium, cut off from the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
_FLAGS += ["--process-per-site", "--disable-smooth-scrolling"]  # these save CPU time


@contextmanager
def chromium():
    """Its event loop stays running in this thread, so run no episode inside it."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
