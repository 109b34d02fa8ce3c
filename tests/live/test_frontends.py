"""Real frontends in Chromium: a picture, a reload, a follow-up, and Stop.

Open WebUI and SillyTavern ask with `!draw` and then `!image`, which work with any model: on a CPU only a tiny one gets
through Open WebUI's 25 KB of tools in time.
"""

import json

import pytest
from harness import fetch, need, proxy, small_workflows, until
from playwright.sync_api import expect

SLOW = "!draw an owl --size 256x256 --steps 150"
expect.set_options(timeout=120_000)


@pytest.fixture
def drawthru():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as running:
        yield running


def shows(page, selector, count=1):
    loaded = (
        "([selector, count]) => [...document.querySelectorAll(selector)].filter(i => i.naturalWidth).length >= count"
    )
    page.wait_for_function(loaded, arg=[selector, count], timeout=120_000)


def stop_cancels_the_job(drawthru, stop):
    def running():
        return json.loads(fetch(f"{need('LIVE_COMFYUI')}/queue"))["queue_running"]

    job = until(running, 300)[0][1]
    stop()
    until(lambda: not running())
    assert "execution_interrupted" in fetch(f"{need('LIVE_COMFYUI')}/history/{job}").decode()
    until(lambda: drawthru.metric('drawings_total{outcome="cancelled"}') == 1)


def test_llama_cpps_web_ui(page, drawthru):
    def say(text):
        page.locator("textarea").fill(text)
        page.locator("button[type=submit]").click()

    page.goto(drawthru.url)
    say("Draw a fox.")
    shows(page, "img[src*='/drawthru/pictures/']")
    expect(page.locator("button[type=submit]")).to_be_visible()
    page.reload()
    shows(page, "img[src*='/drawthru/pictures/']")
    say("Now draw an owl.")
    shows(page, "img[src*='/drawthru/pictures/']", 2)
    say(SLOW)
    stop_cancels_the_job(drawthru, page.get_by_role("button", name="Stop", exact=True).click)


def open_sillytavern(page):
    page.goto(need("LIVE_SILLYTAVERN"))
    page.locator("dialog[open] .popup-button-ok:visible, #chat .mes").first.wait_for()
    for welcome in page.locator("dialog[open] .popup-button-ok:visible").all():
        welcome.click()


def open_character(page):
    page.locator("#rightNavDrawerIcon").click()
    page.locator(".character_select").first.click()
    page.locator("#rightNavDrawerIcon").click()


def test_sillytavern(page, drawthru):
    def say(text):
        expect(page.locator("#send_but")).to_be_visible()
        page.locator("#send_textarea").fill(text)
        page.locator("#send_but").click()

    def connect():
        page.locator("#API-status-top").click()
        page.locator("#main_api").select_option("openai")
        page.locator("#chat_completion_source").select_option("custom")
        page.locator("#custom_api_url_text").fill(f"{drawthru.url}/v1")
        page.locator("#api_button_openai").click()
        page.locator("#API-status-top").click()

    open_sillytavern(page)
    page.locator("#user-settings-button .drawer-icon").click()
    page.locator("#forbid_external_media").uncheck()
    connect()
    open_character(page)
    ours = f"#chat img[src^='{drawthru.url}']"
    say("!draw a fox")
    shows(page, ours)
    expect(page.locator("#send_but")).to_be_visible()
    page.wait_for_timeout(3000)  # It saves the chat and the settings after a pause.
    page.reload()
    connect()
    open_character(page)
    shows(page, ours)
    say("!image an owl")
    shows(page, ours, 2)
    say(SLOW)
    stop_cancels_the_job(drawthru, page.locator("#mes_stop").click)


def test_sillytaverns_imagine(page, drawthru):
    open_sillytavern(page)
    open_character(page)
    page.locator("#extensions-settings-button .drawer-icon").click()
    page.locator(".sd_settings .inline-drawer-toggle").first.click()
    page.locator("#sd_source").select_option("sdcpp")
    page.locator("#sd_sdcpp_url").fill(f"{drawthru.url}/drawthru/images")
    page.locator("#sd_sdcpp_validate").click()
    expect(page.locator("#sd_model")).to_contain_text("small")
    page.locator("#extensions-settings-button .drawer-icon").click()
    page.locator("#send_textarea").fill("/imagine a fox")
    page.locator("#send_textarea").press("Enter")
    shows(page, "#chat img[src*='user/images/']")
    assert page.locator("#chat img[src*='user/images/']").last.evaluate("image => image.naturalWidth") == 64


def open_webui(page, drawthru, chat_api="openai", **params):
    """Points it at drawthru for chat and for images, and opens it."""

    def api(path, body=None):
        return json.loads(fetch(f"{need('LIVE_OPEN_WEBUI')}{path}", body, token))

    token = None
    token = api("/api/v1/auths/signin", {"email": "", "password": ""})["token"]
    base = f"{drawthru.url}/v1"
    connection = {"OPENAI_API_BASE_URLS": [base], "OPENAI_API_KEYS": ["any"], "OPENAI_API_CONFIGS": {}}
    api("/openai/config/update", connection | {"ENABLE_OPENAI_API": chat_api == "openai"})
    connection = {"OLLAMA_BASE_URLS": [drawthru.url], "OLLAMA_API_CONFIGS": {}}
    api("/ollama/config/update", connection | {"ENABLE_OLLAMA_API": chat_api == "ollama"})
    images = {"IMAGE_GENERATION_ENGINE": "openai", "IMAGES_OPENAI_API_BASE_URL": base, "IMAGES_OPENAI_API_KEY": "any"}
    images |= {"ENABLE_IMAGE_GENERATION": True, "IMAGE_SIZE": "512x512", "ENABLE_IMAGE_PROMPT_GENERATION": False}
    api("/api/v1/images/config/update", api("/api/v1/images/config") | images)
    api("/api/v1/users/user/settings/update", {"ui": {"showChangelog": False, "params": params}})
    api("/api/models?refresh=true")

    page.goto(need("LIVE_OPEN_WEBUI"))

    def say(text):
        page.locator("#chat-input").fill(text)
        page.locator("#send-message-button").click()

    return say


def test_open_webui(page, drawthru):
    say = open_webui(page, drawthru)
    ours = "img[src*='/api/v1/files/']"
    say("!draw a fox")
    shows(page, ours)
    # The chat, its title, its tags and its follow-ups, of which only the first draws.
    until(lambda: drawthru.metric("chat_requests_total") >= 4, 600)
    page.reload()
    shows(page, ours)
    say("!image an owl")
    shows(page, ours, 2)
    page.get_by_label("Regenerate").last.wait_for(timeout=120_000)
    say(SLOW)
    stop_cancels_the_job(drawthru, page.get_by_label("Stop").last.click)
    assert drawthru.metric('drawings_total{outcome="done"}') == 2


def test_open_webui_shows_progress_without_a_click(page, drawthru):
    say = open_webui(page, drawthru)
    say("!draw an owl --steps 30")
    status = page.get_by_text("Drawing, step").first
    status.wait_for()
    shows(page, "img[src*='/api/v1/files/']")
    status.wait_for(state="hidden")


def test_open_webuis_own_image_button(page, drawthru):
    # With native function calling, the button only offers the model one more tool.
    say = open_webui(page, drawthru, function_calling="legacy")
    page.locator("#integration-menu-button").click()
    page.get_by_text("Image", exact=True).click()
    page.keyboard.press("Escape")
    say("a heron")
    shows(page, "img[src*='/api/v1/files/']")
    assert page.locator("img[src*='/api/v1/files/']").last.evaluate("image => image.naturalWidth") == 64
    page.get_by_label("Regenerate").last.wait_for(timeout=120_000)
    assert drawthru.metric('drawings_total{outcome="done"}') == 1


def test_open_webuis_ollama_connection(page):
    with proxy(need("LIVE_OLLAMA"), "gpu.share = false", small_workflows()) as drawthru:
        # Its own tools would take a CPU minutes to read.
        say = open_webui(page, drawthru, "ollama", function_calling="legacy", temperature=0)
        page.goto(f"{need('LIVE_OPEN_WEBUI')}/?model={need('LIVE_OLLAMA_TOOL_MODEL')}:latest")
        for count, words in enumerate(["Draw a green frog.", "What is 17 times 3?", "Edit the picture: make it blue."]):
            say(words)
            expect(page.get_by_label("Regenerate")).to_have_count(count + 1, timeout=600_000)
        shows(page, "img[src*='/drawthru/pictures/']", 2)
        drawn, edited = (link.get_attribute("href") for link in page.get_by_role("link", name="Open picture").all())
        assert drawthru.record(edited)["sources"] == [drawn.rsplit("/", 1)[1]]
