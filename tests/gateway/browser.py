"""Headless Chromium for the console's tests."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.async_api import async_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _executable(playwright):
    found = os.environ.get("MODELYARD_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, _NAMES)), playwright.chromium.executable_path
    )
    if found == playwright.chromium.executable_path and not Path(found).exists():
        command = [sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=240)
        assert done.returncode == 0, (
            "No Chromium is on PATH, and Playwright could not download its own. Install one, "
            f"or name it in MODELYARD_TEST_CHROMIUM.\n{done.stdout[-1000:]}{done.stderr[-1000:]}"
        )
    return found


@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=_executable(playwright), args=_FLAGS
        )
        try:
            yield browser
        finally:
            await browser.close()
