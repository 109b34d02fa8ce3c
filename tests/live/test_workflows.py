"""The built-in and imported workflows against a real ComfyUI's validation.

LIVE_COMFYUI_ALL is a ComfyUI with an empty file for each model that the graphs name. A job that it accepts then fails
in a loader, which is not the same message as a job that it rejects.
"""

import subprocess
from pathlib import Path

import pytest
from harness import BINARY, LINK, NOWHERE, ROOT, builtin, fetch, need, picture, proxy, small_workflows, until, user


def import_into(drawthru, file):
    subprocess.run([BINARY, "import", file, "--yes", "--comfyui", drawthru.comfyui, "--config", drawthru.folder / "drawthru.toml"], check=True)
    until(lambda: Path(file).stem in drawthru.workflows(), 10)


def test_comfyui_accepts_every_built_in_graph():
    with proxy(NOWHERE, comfyui=need("LIVE_COMFYUI_ALL")) as drawthru:
        assert set(drawthru.workflows()) == {file.stem for file in ROOT.glob("workflows/*.toml")} - {"models"}
        for name in drawthru.workflows():
            assert "ComfyUI failed in node" in drawthru.try_out(name), name


@pytest.mark.parametrize("name", ["sd15", "sd15-edit"])
def test_the_built_in_checkpoint_graphs_run_to_the_end(name):
    with proxy(NOWHERE) as drawthru:
        assert picture(LINK.search(drawthru.try_out(name))[1]).size == (64, 64)


def test_every_export_imports_and_is_accepted():
    exports = sorted(Path(need("LIVE_EXPORTS")).glob("*.json"))
    assert exports
    with proxy(NOWHERE, comfyui=need("LIVE_COMFYUI_ALL")) as drawthru:
        for file in exports:
            import_into(drawthru, file)
            assert "ComfyUI failed in node" in drawthru.try_out(file.stem), file


def test_a_png_that_comfyui_saved_imports_and_draws(tmp_path):
    graph = builtin("checkpoint")
    graph["result"] = {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "drawthru"}}
    with proxy(NOWHERE, "pictures.keep_workflow = true", {"own": (graph, small_workflows()["small"][1])}) as drawthru:
        (tmp_path / "saved.png").write_bytes(fetch(LINK.search(drawthru.say([user("/draw an owl")]))[1]))
        import_into(drawthru, tmp_path / "saved.png")
        assert "a fox" in picture(LINK.search(drawthru.try_out("saved"))[1]).info["prompt"]
