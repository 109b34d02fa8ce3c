"""The status page in Chromium, in front of real servers."""

import re

import pytest
from harness import NOWHERE, builtin, need, proxy, small_workflows
from playwright.sync_api import expect

expect.set_options(timeout=120_000)
# The lowest ratio of any visible text to its ground, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const ground = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? ground(node.parentElement) : colour;
  };
  const shown = [...document.querySelectorAll("body *")].filter((node) => node.offsetParent && node.textContent);
  return Math.min(...shown.map((node) => {
    const ratio = luminance(channels(getComputedStyle(node).color)) / luminance(ground(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def workflows():
    """One that draws at once, one that takes long, and one whose sampler fails."""
    slow = "[defaults]\nwidth = 256\nheight = 256\nsteps = 150\n"
    broken = builtin("checkpoint")
    broken["wrong"] = {"class_type": "EmptyLatentAudio", "inputs": {"seconds": 1, "batch_size": 1}}
    broken["sample"]["inputs"]["latent_image"] = ["wrong", 0]
    return small_workflows() | {"tedious": (builtin("checkpoint"), slow), "wrong <b>": (broken, "")}


@pytest.fixture
def drawthru(page):
    with proxy(need("LIVE_UPSTREAM"), workflows=workflows()) as running:
        page.goto(f"{running.url}/drawthru/")
        expect(page.locator("#headline")).to_have_text("Ready to draw")
        yield running


def try_with(page, target):
    page.get_by_label("Send it to").select_option(target)
    page.get_by_role("button", name="Draw").click()


def shows_a_picture(page):
    page.wait_for_selector("#trial-pictures img", timeout=300_000)
    expect(page.locator("#trial-pictures img")).not_to_have_js_property("naturalWidth", 0)


def test_the_addresses_can_be_copied(page, drawthru):
    for button, host in [("Copy the base URL", "127.0.0.1"), ("Copy the base URL for Docker", "host.docker.internal")]:
        page.get_by_label(button, exact=True).click()
        page.get_by_label("What to draw").fill("")
        page.keyboard.press("ControlOrMeta+V")
        expect(page.get_by_label("What to draw")).to_have_value(f"{drawthru.url}/v1".replace("127.0.0.1", host))


def test_a_prompt_is_tried_on_comfyui_alone_and_through_the_model(page, drawthru):
    try_with(page, "size:256x256")
    shows_a_picture(page)
    expect(page.locator("#trial-result")).to_contain_text("256x256")
    expect(page.locator("#last")).to_contain_text("Done")
    model = page.locator("option[value^='model:']").first.get_attribute("value")
    try_with(page, model)
    shows_a_picture(page)
    expect(page.locator("#trial-result")).to_contain_text("The model called the drawing tool")


def test_a_drawing_shows_its_steps_and_can_be_stopped(page, drawthru):
    try_with(page, "workflow:tedious")
    expect(page.locator("#open")).to_contain_text(re.compile(r"tedious.*step \d+/150"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#last")).to_contain_text("Cancelled")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_failure_is_on_top_and_can_be_read_on_a_phone(page, drawthru, scheme):
    page.set_viewport_size({"width": 320, "height": 700})
    page.emulate_media(color_scheme=scheme)
    try_with(page, "workflow:wrong <b>")
    expect(page.locator("#headline")).to_have_text("The last drawing failed")
    expect(page.locator("#last")).to_contain_text(re.compile("wrong <b>.*KSampler"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_nothing_stays_green_when_drawthru_has_stopped(page, drawthru):
    drawthru.process.terminate()
    expect(page.locator("#headline")).to_have_text("drawthru does not answer")
    expect(page.locator(".ok:visible")).to_have_count(0)


def test_a_comfyui_that_is_down_is_on_top(page):
    with proxy(need("LIVE_UPSTREAM"), comfyui=NOWHERE) as drawthru:
        page.goto(f"{drawthru.url}/drawthru/")
        expect(page.locator("#headline")).to_have_text("ComfyUI is down")


def test_a_key_of_drawthrus_is_asked_for_once(page):
    with proxy(need("LIVE_UPSTREAM"), "api_keys = ['sesame']", small_workflows()) as drawthru:
        page.goto(drawthru.url.replace("//", "//me:sesame@") + "/drawthru/")
        expect(page.locator("#key-advice")).to_contain_text("api_keys")
        try_with(page, "workflow:")
        shows_a_picture(page)


def test_the_upstreams_key_is_typed_in(page):
    with proxy(need("LIVE_KEYED"), workflows=small_workflows()) as drawthru:
        page.goto(f"{drawthru.url}/drawthru/")
        try_with(page, "workflow:")
        expect(page.locator("#trial-result")).to_contain_text("refuses this API key")
        page.get_by_label("The model server's key").fill(need("LIVE_KEYED_KEY"))
        try_with(page, "workflow:")
        shows_a_picture(page)
