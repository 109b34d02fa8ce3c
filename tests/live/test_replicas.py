"""Two replicas behind a real nginx, with the shipped nginx.conf."""

import shutil
import socket
import subprocess

import pytest
from harness import LINK, ROOT, Proxy, assistant, need, picture, proxy, small_workflows, until, user


def test_two_replicas_continue_each_others_conversations(tmp_path):
    nginx = shutil.which("nginx") or pytest.skip("no nginx on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"upstream": need("LIVE_UPSTREAM"), "workflows": small_workflows(), "pictures": tmp_path / "pictures"}
    with proxy(**options) as one, proxy(**options) as two:
        site = (ROOT / "docker/nginx.conf").read_text().replace("listen 8190", f"listen 127.0.0.1:{port}")
        for name, replica in [("drawthru-1", one), ("drawthru-2", two)]:
            site = site.replace(f"{name}:8190", replica.url.removeprefix("http://"))
        folders = " ".join(f"{kind}_temp_path t;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
        main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {site} }}"
        (tmp_path / "nginx.conf").write_text(main)
        with subprocess.Popen([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]) as balancer:
            try:
                until((tmp_path / "pid").exists)
                front = Proxy(balancer, tmp_path, f"http://127.0.0.1:{port}", one.comfyui)
                frog = front.say([user("/draw a frog")])
                hat = front.say([user("Draw a frog."), assistant(frog), user("/draw a hat --workflow small-edit")])
                assert [replica.metric("chat_requests_total") for replica in (one, two)] == [1, 1]
                for link in LINK.findall(frog + hat + hat + frog):
                    assert link.startswith(front.url) and picture(link).size == (64, 64)
                assert LINK.search(hat)
            finally:
                balancer.terminate()
