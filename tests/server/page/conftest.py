import pytest
from helpers.page_server import page_server
from helpers.support import program
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 700})
    page.set_default_timeout(60_000)
    problems = []
    page.on("pageerror", problems.append)
    yield page
    page.close()
    assert not problems


@pytest.fixture
def server(page):
    with page_server() as server:
        page.goto(server.url)
        yield server
