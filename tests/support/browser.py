"""Drives the server's page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

from tests.support.server import wait_until

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@contextmanager
def browser(url):
    options = webdriver.ChromeOptions()
    for flag in [*_FLAGS.split(), "window-size=1100,700", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as page:
        page.get(url)
        yield page


def text_of(page, selector):
    return [each.get_property("textContent") for each in page.find_elements("css selector", selector)]


def ask(page, question, document=None):
    """Returns the figures under the answer, or None after an error."""
    if document is not None:
        page.execute_script("document.getElementById('document').value = arguments[0]", document)
    earlier = len(text_of(page, ".figures"))
    page.find_element("id", "question").send_keys(f"{question}\n")
    wait_until(lambda: text_of(page, ".figures")[earlier:] or text_of(page, "#error")[0])
    wait_until(page.find_element("id", "send").is_displayed)
    return next(iter(text_of(page, ".figures")[earlier:]), None)
