"""The built-in, imported and saved workflows, run to the end on a real ComfyUI."""

import json
import urllib.parse
import urllib.request
import uuid

import pytest
from harness import LINK, NOWHERE, builtin, fetch, need, picture, proxy, small_workflows, until, user


@pytest.mark.parametrize("name", ["sd15", "sd15-edit"])
def test_the_built_in_checkpoint_graphs_run_to_the_end(name):
    with proxy(NOWHERE) as drawthru:
        assert picture(LINK.search(drawthru.try_out(name))[1]).size == (64, 64)


def test_a_png_that_comfyui_saved_imports_and_draws(tmp_path):
    graph = builtin("checkpoint")
    graph["result"] = {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "drawthru"}}
    with proxy(NOWHERE, "pictures.keep_workflow = true", {"own": (graph, small_workflows()["small"][1])}) as drawthru:
        (tmp_path / "saved.png").write_bytes(fetch(LINK.search(drawthru.say([user("/draw an owl")]))[1]))
        drawthru.import_(tmp_path / "saved.png", "saved")
        assert "a fox" in picture(LINK.search(drawthru.try_out("saved"))[1]).info["prompt"]


def test_saving_in_comfyuis_page_leads_to_a_picture_and_its_last_job_imports(page):
    graph = builtin("checkpoint")
    graph["checkpoint"]["inputs"]["ckpt_name"] = json.loads(fetch(f"{need('LIVE_COMFYUI')}/models/checkpoints"))[0]
    graph["positive"]["inputs"]["text"] = "ink, {{prompt}}"
    graph["negative"]["inputs"]["text"] = "blurry"
    graph["latent"]["inputs"] |= {"width": 64, "height": 64}
    graph["sample"]["inputs"] |= {"seed": 1, "steps": 2, "cfg": 3, "sampler_name": "euler", "scheduler": "normal"}
    name = f"live {uuid.uuid4().hex[:6]}"
    saved = f"{need('LIVE_COMFYUI')}/userdata/{urllib.parse.quote(f'workflows/drawthru/{name}.json', safe='')}"

    with proxy(NOWHERE) as drawthru:
        page.goto(need("LIVE_COMFYUI"))
        page.wait_for_function("window.app?.graph && window.app.extensionManager", timeout=120_000)
        page.wait_for_timeout(3000)
        page.keyboard.press("Escape")
        page.evaluate("graph => window.app.loadApiJson(graph, 'new')", graph)
        page.wait_for_timeout(1000)
        page.keyboard.press("Control+s")
        page.get_by_role("dialog").get_by_role("textbox").fill(f"drawthru/{name}")
        page.keyboard.press("Enter")
        try:
            until(lambda: name in drawthru.workflows(), 10)
            record = drawthru.record(LINK.search(drawthru.say([user("/draw a fox")]))[1])
            assert (record["workflow"], record["settings"]["cfg"]) == (name, 3)

            page.evaluate("window.app.queuePrompt(0)")
            until(lambda: "extra_pnginfo" in fetch(f"{need('LIVE_COMFYUI')}/history?max_items=1").decode())
            drawthru.say([user("/draw a job of our own, which is not the last of the page")])
            drawthru.import_("--last", "last")
            assert "ink, {{prompt}}" in (drawthru.folder / "workflows/last.json").read_text()
        finally:
            urllib.request.urlopen(urllib.request.Request(saved, method="DELETE"))
