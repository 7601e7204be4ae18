"""The API's description, and its page in a real browser."""

import asyncio
import json
import re

import jsonschema
import pytest
from playwright.sync_api import expect, sync_playwright

from bandit_worker import Config, Selector
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.log.kafka.local import free_ports
from tests.support.serving import FLAGS, ODD_NAME, TOKEN, ask, call, request


def test_the_page_needs_nothing_from_elsewhere_and_sends_each_example_with_the_token(
    served, program, tmp_path
):
    address, requested, errors = f"http://127.0.0.1:{served[1]}/", [], []
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.on("request", lambda each: requested.append(each.url))
        for event in ("pageerror", "console"):
            page.on(event, lambda each: errors.append(str(each)))
        page.goto(f"{address}docs")
        expect(page.get_by_role("status")).to_contain_text("Enter the token")
        page.get_by_label("Token").fill("wrong")
        expect(page.get_by_role("status")).to_contain_text("not the token")
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_label("Token").press("Enter")
        expect(page.get_by_role("status")).to_contain_text("are real")
        expect(page.locator("section")).to_have_count(10)
        for section in page.locator("section").all():
            section.get_by_role("button").click()
            expect(section.locator("pre")).to_have_text(re.compile(r"^20[02] "))
        assert errors == []
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        statuses = page.locator("#reward table").last.locator("th").all_inner_texts()
        assert statuses == ["202", "401", "413", "415", "422", "503"]

        page.locator("#evaluate_flag input").fill(ODD_NAME)
        page.locator("#evaluate_flag button").click()
        expect(page.locator("#evaluate_flag pre")).to_contain_text(f'"key": "{ODD_NAME}"')
        assert page.locator("b").count() == 0
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert all(each.startswith(address) for each in requested)


def test_without_the_token_the_description_names_no_experiment(served):
    status, public = request(served[1], "/openapi.json")
    assert (status, "banner" in public, "banner" in str(ask(served[1], "/openapi.json")[1])) == (
        200,
        False,
        True,
    )


@pytest.mark.parametrize("name", FLAGS)
def test_the_examples_run_under_any_config_and_every_answer_is_described(name, request):
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}
    config = Config.from_table({"kafka": kafka, "experiments": {name: FLAGS[name]}})
    selector = Selector.connect(config, wait_s=0)
    request.addfinalizer(lambda: selector.close(timeout_s=0))
    app = create_app(Decisions(config, selector), None, None)
    document = json.loads(asyncio.run(call(app, "/openapi.json"))[1])
    for path, operation in (
        (path, each["post"]) for path, each in document["paths"].items() if "post" in each
    ):
        example = operation["requestBody"]["content"]["application/json"].get("example")
        if (path, name, example) == ("/slate", "checkout", None):  # a unit experiment has no slates
            continue
        path = path.format(**{each["name"]: each["example"] for each in operation["parameters"]})
        for body in (example, b"{", b" " * 600_000, example | {"experiment": "unknown"}):
            status, answer = asyncio.run(call(app, path, body))
            assert status < 300 or body is not example, (path, answer)
            if content := operation["responses"][str(status)].get("content"):
                jsonschema.validate(json.loads(answer), document | content["application/json"]["schema"])
