"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.outside import absent

PREFIX, TOKEN = "/team/tuning", "s3cret"
_PATIENCE = 180_000  # milliseconds, for a busy machine


@contextmanager
def chromium():
    if not (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        absent("Chromium is not installed")
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visiting(browser, url, token=None, **options):
    """Yields a page. It must leave nothing in its `errors`, and ask for nothing beyond `url`."""
    credentials = token and {"username": "anyone", "password": token}
    with browser.new_context(base_url=url, http_credentials=credentials, **options) as context:
        context.set_default_timeout(_PATIENCE)
        page, asked = context.new_page(), []
        page.errors = []
        context.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        context.on("weberror", lambda failure: page.errors.append(str(failure.error)))
        context.on("request", lambda request: asked.append(request.url))
        yield page
    assert page.errors == []
    assert [address for address in asked if not address.startswith((url, "data:"))] == []


def tab_to(page, target):
    """Reach it with the Tab key alone."""
    expect(target).to_be_visible()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"The Tab key does not reach {target}.")


def press(page, target, key="Enter"):
    tab_to(page, target)
    page.keyboard.press(key)


def type_into(page, target, text):
    press(page, target, "Control+a")
    page.keyboard.insert_text(text)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def figure(page, label):
    return page.locator(".stats div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def open_tab(page, name):
    tab_to(page, page.get_by_role("tab", selected=True))
    for _ in range(7):
        if page.get_by_role("tab", selected=True).inner_text() != name:
            page.keyboard.press("ArrowRight")
    return page.get_by_role("tabpanel", name=name)


def choose(page, opener, files, key="Enter"):
    with page.expect_file_chooser() as choice:
        press(page, opener, key)
    choice.value.set_files(files)


def drop(page, files):
    transfer = page.evaluate_handle("new DataTransfer()")
    for name, text in files.items():
        transfer.evaluate("(transfer, [name, text]) => transfer.items.add(new File([text], name))", [name, text])
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})


def expect_errors(page, text):
    """Take from the page's errors those that the test caused."""
    page.errors[:] = [error for error in page.errors if text not in error]
