"""The built-in workflows, ComfyUI's templates and imported files against the real server's validation.

LIVE_COMFYUI_EMPTY is a ComfyUI with no models, and LIVE_COMFYUI_MODELS is its models folder, which these tests fill
with empty files. A job that ComfyUI accepts then fails in a loader, which is not the message of a job that it rejects.
"""

import contextlib
import json
import re
from pathlib import Path

from harness import NOWHERE, ROOT, fetch, need, proxy

ACCEPTED = "ComfyUI failed in node"
BYPASSED_OR_MUTED = (2, 4)


@contextlib.contextmanager
def installed(files):
    paths = [Path(need("LIVE_COMFYUI_MODELS")) / file for file in files]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch(exist_ok=False)
    try:
        with proxy(NOWHERE, comfyui=need("LIVE_COMFYUI_EMPTY")) as drawthru:
            yield drawthru
    finally:
        for path in paths:
            path.unlink()


def served(path):
    return json.loads(fetch(need("LIVE_COMFYUI_EMPTY") + path))


def version(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def local_templates():
    running = version(served("/system_stats")["system"]["comfyui_version"])
    for category in served("/templates/index.json"):
        for template in category["templates"]:
            tags = set(template.get("tags", []))
            is_local = "API" not in tags and template.get("openSource") is not False
            can_run = version(template.get("minComfyUIVersion", "0")) <= running
            if tags & {"Text to Image", "Image Edit"} and is_local and can_run:
                yield template


def needs(template):
    """The model files that a template's loaders say they need, and whether it takes a picture."""
    file = served(f"/templates/{template['name']}.json")
    subgraphs = {subgraph["id"]: subgraph for subgraph in file.get("definitions", {}).get("subgraphs", [])}
    nodes, files, takes_picture = list(file["nodes"]), set(), False
    while nodes:
        node = nodes.pop()
        if node.get("mode") not in BYPASSED_OR_MUTED:
            nodes += subgraphs.get(node["type"], {}).get("nodes", [])
            files |= {f"{model['directory']}/{model['name']}" for model in node["properties"].get("models") or []}
            takes_picture |= node["type"] == "LoadImage"
    return files, takes_picture


def test_nine_tenths_by_usage_are_offered_and_accepted():
    usage = {True: 0, False: 0}
    count = {True: 0, False: 0}
    for template in local_templates():
        files, takes_picture = needs(template)
        with installed(files) as drawthru:
            offered = drawthru.workflows()
            names = [name for name, workflow in offered.items() if workflow["edits"] == takes_picture]
            answer = drawthru.try_out(names[0]) if names else f"only {list(offered)} are offered"
            works = ACCEPTED in answer
            print("LIVE", template["name"], template.get("usage", 0), names[0] if works else f"FAILS: {answer}")
        usage[works] += template.get("usage", 0)
        count[works] += 1
    share = usage[True] / sum(usage.values())
    print(f"LIVE {count[True]} of {sum(count.values())} templates, {share:.1%} by usage")
    assert share >= 0.9


def test_gguf_files_stand_in_for_a_built_in_workflow_and_for_a_template():
    files = [
        "diffusion_models/z_image_turbo-Q5_K_S.gguf",
        "text_encoders/Qwen3-4B.i1-Q5_K_S.gguf",
        "vae/ae.safetensors",
        "diffusion_models/Chroma1-HD-Q4_0.gguf",
        "text_encoders/t5-v1_1-xxl-encoder-Q8_0.gguf",
    ]
    with installed(files) as drawthru:
        assert list(drawthru.workflows()) == ["z-image-turbo", "chroma1-hd"]
        for name in drawthru.workflows():
            answer = drawthru.try_out(name)
            assert ACCEPTED in answer and ("GGUF" in answer or "VAELoader" in answer)


def files_in(graphs):
    folders = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints", "vae_name": "vae", "lora_name": "loras"}
    inputs = [item for graph in graphs for node in graph.values() for item in node["inputs"].items()]
    named = [(name, value) for name, value in inputs if str(value).endswith(".safetensors")]
    return {f"{folders.get(name, 'text_encoders')}/{value}" for name, value in named}


def test_comfyui_accepts_every_built_in_graph_with_one_picture_and_with_four():
    names = ["v1-5-pruned", "SD1.5/lcm", "a_xl", "xl_vpred", "xl_lightning", "sd_turbo", "flux1-dev", "flux1-schnell"]
    graphs = [json.loads(file.read_text()) for file in ROOT.glob("workflows/*.json")]
    with installed(files_in(graphs) | {f"checkpoints/{name}.safetensors" for name in names}) as drawthru:
        assert set(drawthru.workflows()) == {file.stem for file in ROOT.glob("workflows/*.toml")} - {"models"}
        for name in drawthru.workflows():
            for pictures in (1, 4):
                assert ACCEPTED in drawthru.try_out(name, pictures), name


def test_every_export_imports_and_is_accepted():
    exports = sorted(Path(need("LIVE_EXPORTS")).glob("*.json"))
    assert exports
    with installed(files_in(json.loads(file.read_text()) for file in exports)) as drawthru:
        for file in exports:
            drawthru.import_(file, file.stem)
            assert ACCEPTED in drawthru.try_out(file.stem), file
