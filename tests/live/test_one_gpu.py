"""Turns in front of the real llama-swap, Ollama and llama.cpp's router."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import LINK, fetch, need, photo, picture, proxy, small_workflows, until, user

SHARE = "gpu.share = true\n"


def running(drawthru):
    return [model["model"] for model in json.loads(fetch(f"{drawthru.url}/running"))["running"]]


def swap(**options):
    key = need("LIVE_SWAP_KEY")
    settings = f"{SHARE}upstream.api_key = '{key}'\ncomfyui.api_key = '{key}'"
    return proxy(need("LIVE_SWAP"), settings, **{"workflows": small_workflows()} | options)


def test_a_long_answer_streams_to_its_end_while_another_person_draws():
    with swap() as drawthru, ThreadPoolExecutor() as pool:
        options = {"model": need("LIVE_SWAP_MODEL"), "max_tokens": 600, "extra_body": {"ignore_eos": True}}
        create = drawthru.client.chat.completions.create
        long = create(messages=[user("Tell a story.")], stream=True, tool_choice="none", **options)
        next(chunk for chunk in long if chunk.choices[0].delta.content)
        drawing = pool.submit(drawthru.say, [user("/draw a fox")])
        until(lambda: json.loads(fetch(f"{drawthru.url}/drawthru/status"))["gpu"]["drawings_waiting"])
        assert [chunk.choices[0].finish_reason for chunk in long][-1] == "length"
        picture(LINK.search(drawing.result())[1])
        assert need("LIVE_SWAP_MODEL") not in running(drawthru) and drawthru.metric("unloads_total") == 1


def test_a_call_is_drawn_between_two_rounds_though_the_model_loads_behind_a_banner():
    with swap() as drawthru:
        messages = [user("/image a cat")]
        answer = drawthru.say(messages, need("LIVE_SWAP_MODEL"), max_tokens=200)
        picture(LINK.search(answer)[1])
        assert "drawthru:" not in answer and drawthru.metric("unloads_total") == 1


def test_a_refusal_behind_the_banner_is_recovered_from():
    with swap() as drawthru:
        fetch(f"{drawthru.url}/unload")
        create = drawthru.client.chat.completions.create
        chunks = list(create(model=need("LIVE_SWAP_MODEL"), messages=[photo("What?")], stream=True, max_tokens=20))
        assert "━" in chunks[0].choices[0].delta.reasoning_content
        assert "cannot see" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_llama_swaps_ui_and_logs_work_through_the_proxy(page):
    with swap() as drawthru:
        page.goto(f"{drawthru.url}/ui/#/models")
        page.get_by_text(need("LIVE_SWAP_MODEL")).first.wait_for()
        first_lines = (
            "fetch('/logs/stream').then(r => r.body.getReader().read()).then(c => new TextDecoder().decode(c.value))"
        )
        assert "[INFO]" in page.evaluate(first_lines)


def test_a_comfyui_that_llama_swap_runs_is_started_and_its_models_are_found():
    with swap(comfyui=need("LIVE_SWAP_COMFYUI"), workflows={}) as drawthru:
        for _ in range(2):
            assert drawthru.say([user("Hello.")], need("LIVE_SWAP_MODEL"), max_tokens=5, tool_choice="none")
            picture(LINK.search(drawthru.say([user("/draw a fox --size 64x64 --steps 2")]))[1])
            assert len(running(drawthru)) == 1 and need("LIVE_SWAP_MODEL") not in running(drawthru)


@pytest.mark.parametrize(("server", "listing"), [("LIVE_OLLAMA", "/api/ps"), ("LIVE_ROUTER", "/models")])
def test_other_servers_unload_too(server, listing):
    def is_loaded():
        reply = json.loads(fetch(need(server) + listing))
        return bool(reply.get("models")) or any(model["status"]["value"] == "loaded" for model in reply.get("data", []))

    with proxy(need(server), SHARE, small_workflows()) as drawthru:
        for unloads in (1, 2):
            assert drawthru.say([user("Hello.")], need(f"{server}_MODEL"), max_tokens=5, tool_choice="none")
            assert is_loaded()
            picture(LINK.search(drawthru.say([user("/draw a fox")]))[1])
            assert not is_loaded() and drawthru.metric("unloads_total") == unloads


def test_a_model_is_not_loaded_until_a_job_from_comfyuis_page_has_ended():
    def queue():
        return json.loads(fetch(f"{need('LIVE_COMFYUI')}/queue"))["queue_running"]

    with swap() as drawthru, proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as stranger:
        fetch(f"{drawthru.url}/unload")
        until(lambda: json.loads(fetch(f"{drawthru.url}/drawthru/status"))["gpu"]["holder"] == "upstream")
        with ThreadPoolExecutor() as pool:
            pool.submit(stranger.say, [user("/draw an owl --steps 20")])
            until(queue)
            chat = pool.submit(drawthru.say, [user("Hello.")], need("LIVE_SWAP_MODEL"), max_tokens=5)
            until(lambda: running(drawthru))
            assert not queue()
            chat.result()


def test_the_routers_slots_do_not_load_a_model_during_a_drawing():
    def is_loaded():
        models = json.loads(fetch(f"{need('LIVE_ROUTER')}/models"))["data"]
        return any(model["status"]["value"] != "unloaded" for model in models)

    with proxy(need("LIVE_ROUTER"), SHARE, small_workflows()) as drawthru, ThreadPoolExecutor() as pool:
        pool.submit(drawthru.say, [user("/draw an owl --steps 20")])
        until(lambda: json.loads(fetch(f"{need('LIVE_COMFYUI')}/queue"))["queue_running"])
        slots = pool.submit(fetch, f"{drawthru.url}/slots?model={need('LIVE_ROUTER_MODEL')}")
        until(is_loaded)
        assert not json.loads(fetch(f"{need('LIVE_COMFYUI')}/queue"))["queue_running"]
        assert json.loads(slots.result())
