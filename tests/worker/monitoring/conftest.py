import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture
def page(program):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page()
        page.errors, page.requested = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        browser.close()
