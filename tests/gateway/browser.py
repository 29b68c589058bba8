"""Headless Chromium for the console's tests: the machine's, or else Debian's from the cache."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from xml.sax.saxutils import escape

from filelock import AsyncFileLock
from playwright.async_api import async_playwright, expect

from modelyard import Settings
from modelyard.stack import debian

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}

_LOCAL = re.compile(r"http://127\.0\.0\.1:|file:///|data:")
_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_PACKAGES = ("chromium-headless-shell", "chromium-common", "fonts-dejavu-core", "patchelf")

expect.set_options(timeout=90_000)


@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(args=_FLAGS, **await _launch_options(playwright))
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.asynccontextmanager
async def watched_page(browser):
    """A page that fails the test on a script error, a breach of its policy, or another host."""
    faults = []
    async with await browser.new_context(viewport=DESKTOP) as tabs:
        tabs.set_default_timeout(90_000)
        tabs.on("weberror", lambda thrown: faults.append(thrown.error.stack))
        tabs.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        tabs.on("request", lambda sent: _LOCAL.match(sent.url) or faults.append(sent.url))
        yield await tabs.new_page()
    assert faults == []


async def at_both_widths(page):
    """Goes round once on a phone and once on a desktop. Nothing may stick out at either."""
    for size in (PHONE, DESKTOP):
        await page.set_viewport_size(size)
        yield size
        await fits(page)


async def fits(page):
    for _ in range(2):  # a chart is drawn again in the frame after its width changes
        await page.evaluate("new Promise(requestAnimationFrame)")
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def is_readable(element, text):
    """On the screen and whole: no ellipsis or edge cuts it off."""
    await expect(element).to_contain_text(text)
    await expect(element).to_be_visible()
    assert await element.evaluate(
        "it => it.scrollWidth <= it.clientWidth && it.getBoundingClientRect().right <= innerWidth"
    )


async def go(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name, exact=True).click()
    await expect(page).to_have_title(f"{name} · modelyard")


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def sign_in(page, caller, path=""):
    await page.goto(f"{caller.url}/#/{path}")
    await page.get_by_label("Key").fill(caller.key)
    await press(page, "Sign in")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()


async def say(page, message):
    await page.get_by_label("Message", exact=True).fill(message)
    await page.keyboard.press("Enter")


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


async def shows_markup_as_text(page, *selectors):
    for selector in selectors:
        await expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert await page.locator("main img, main b:text-is('bold')").count() == 0
    await fits(page)


async def _launch_options(playwright):
    names = [*_NAMES, playwright.chromium.executable_path]
    found = os.environ.get("MODELYARD_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, names)), None
    )
    if found:
        return {"executable_path": found}
    if sys.platform == "linux":
        return await _from_debian(Settings().cache.expanduser().absolute() / "test-servers")
    install = [sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]
    subprocess.run(install, check=True, timeout=240)
    return {"executable_path": playwright.chromium.executable_path}


async def _from_debian(cache):
    root = cache / "chromium"
    program, fonts = root / "usr/lib/chromium/chromium-headless-shell", root / "fonts.conf"
    # It holds the folder's path and is written last, so it also tells that the folder is usable.
    settings = (
        f"<fontconfig><dir>{escape(str(root))}/usr/share/fonts</dir>"
        f"<cachedir>{escape(str(root))}/font-cache</cachedir></fontconfig>"
    )
    cache.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(cache / "chromium.lock"):
        if not (fonts.is_file() and fonts.read_text() == settings):
            shutil.rmtree(root, ignore_errors=True)
            await debian.unpack(_PACKAGES, "stable", root)
            # Chromium starts itself again for each page, so it has to name Debian's loader itself.
            loader = _loader(root)
            patchelf = [loader, "--library-path", loader.parent, root / "usr/bin/patchelf"]
            subprocess.run([*patchelf, "--set-interpreter", loader, program], check=True)
            fonts.write_text(settings)
    libraries = _loader(root).parent
    own = {"LD_LIBRARY_PATH": f"{libraries}:{libraries}/pulseaudio", "FONTCONFIG_FILE": str(fonts)}
    return {"executable_path": program, "env": os.environ | own}


def _loader(root):
    return next(root.glob("usr/lib/*-linux-gnu/ld*.so.[0-9]"))
