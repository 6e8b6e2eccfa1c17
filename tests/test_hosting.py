"""The contracts of Inference Endpoints, SageMaker, Vertex AI and Kubernetes."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import kubernetes_validate
import pytest
import yaml

from configs.settings import Settings, load_settings
from loaders.errors import CheckpointError
from server.buckets import with_local_model
from tests.servers import free_port, server_in_a_thread, wait_for

ROOT = Path(__file__).parent.parent
TURNS = [{"role": "user", "content": "Name a colour."}]
GREEDY = {"max_tokens": 8, "temperature": 0}
PARAMETERS = {"max_new_tokens": 8, "temperature": 0}
VARIABLES = {*Settings.model_fields, "hf_token"}


@pytest.fixture
def bucket(llama, monkeypatch):
    """As much of Cloud Storage's JSON API as a download needs, holding the tiny model at gs://bucket/models/one."""
    files = {f"models/one/{path.name}": path.read_bytes() for path in llama.iterdir()}
    files |= {"models/one/": b"", "models/one-more/config.json": b"{"}

    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            if "/o/" in address.path:
                body = files[unquote(address.path.partition("/o/")[2])]
            else:
                names = [
                    name
                    for name in files
                    if name.startswith(unquote(address.query.partition("prefix=")[2].split("&")[0]))
                ]
                items = [{"name": name, "generation": str(len(files[name]))} for name in names]
                body = json.dumps({"items": items}).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as storage:
        # With this set, the client also looks for no credentials.
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{storage.server_port}")
        threading.Thread(target=storage.serve_forever, args=(0.01,)).start()
        yield files
        storage.shutdown()


def test_sagemaker_s_one_route_answers_each_body_as_its_own_route_does(server):
    assert server.get("/ping").status_code == 200
    for path, body, key in (
        ("/", {"inputs": "Name a colour.", "parameters": PARAMETERS}, "generated_text"),
        ("/", {"messages": TURNS, "parameters": PARAMETERS}, "generated_text"),
        ("/v1/chat/completions", {"messages": TURNS, **GREEDY}, "choices"),
        ("/v1/completions", {"prompt": "Red and", **GREEDY}, "choices"),
    ):
        assert server.ok("/invocations", **body)[key] == server.ok(path, **body)[key]
    assert server.events("/invocations", messages=TURNS, stream=True, **GREEDY)[-1] == "[DONE]"
    assert server.post("/invocations", json={}).status_code == 422


def test_vertex_s_instances_give_strings_in_order_and_one_bad_instance_fails_all(server):
    chat = server.ok("/v1/chat/completions", messages=TURNS, **GREEDY)["choices"][0]["message"]["content"]
    short, long = (server.ok("/", inputs="Hi", parameters=PARAMETERS | {"max_new_tokens": n}) for n in (2, 8))
    instances = [{"inputs": "Hi", "parameters": {"max_new_tokens": 2}}, {"inputs": "Hi"}]
    predictions = server.ok("/invocations", instances=instances, parameters=PARAMETERS)["predictions"]
    assert predictions == [short["generated_text"], long["generated_text"]]
    assert server.ok("/invocations", instances=[{"messages": TURNS, **GREEDY}]) == {"predictions": [chat]}
    endless = {"prompt": "x", "max_tokens": 8000, "ignore_eos": True}
    for bad, named in (({"stream": True}, "stream"), ({"inputs": "x", "parameters": {"top_p": 2}}, "parameters.top_p")):
        refused = server.post("/invocations", json={"instances": [endless, bad]})
        assert (refused.status_code, f"instances.1.{named}" in refused.json()["error"]) == (422, True)
    wait_for(lambda: not server.requests(), seconds=10)


def test_vertex_s_variables_name_the_model_port_and_routes(bucket, monkeypatch):
    route, port = "/v1/endpoints/1/deployedModels/2", free_port()
    variables = {"STORAGE_URI": "gs://bucket/models/one", "HEALTH_ROUTE": route, "PREDICT_ROUTE": f"{route}:predict"}
    for name, value in (variables | {"HTTP_PORT": str(port)}).items():
        monkeypatch.setenv(f"AIP_{name}", value)
    settings = load_settings()
    with server_in_a_thread(settings.model, port=settings.port, api_key="k") as server:
        assert (server.port, server.get(route).status_code) == (port, 200)
        assert server.post(f"{route}:predict", json={}).status_code == 401
        server.headers["x-api-key"] = "k"
        assert len(server.ok(f"{route}:predict", instances=[{"inputs": "Hi"}] * 2)["predictions"]) == 2
        subprocess.run([sys.executable, "-m", "server.healthcheck"], check=True)
    assert subprocess.run([sys.executable, "-m", "server.healthcheck"]).returncode == 1


def test_a_bucket_is_downloaded_again_only_when_it_changes_and_never_outside_its_folder(bucket):
    settings = load_settings(model="gs://bucket/models/one/")
    (first := Path(with_local_model(settings).model, "mark")).touch()
    assert Path(with_local_model(settings).model, "mark").exists()
    bucket["models/one/config.json"] += b" "
    assert Path(with_local_model(settings).model, "config.json").read_bytes() == bucket["models/one/config.json"]
    assert not first.exists()
    bucket["models/one/../../x"] = b""
    with pytest.raises(CheckpointError, match="outside its folder"):
        with_local_model(settings)
    with pytest.raises(CheckpointError, match="holds no files"):
        with_local_model(load_settings(model="gs://bucket/nothing"))


def test_the_tree_copied_into_a_model_loads_as_the_toolkit_loads_a_handler(llama, tmp_path):
    """With no temporary folder, too, as in the image with a read-only root."""
    [variable] = re.findall(r"(TORCH\w+)=/cache\b", (ROOT / "Dockerfile").read_text())
    for package in ("compute", "configs", "engine", "loaders"):
        shutil.copytree(ROOT / package, llama / package)
    shutil.copy(ROOT / "handler.py", llama)
    script = f"""
import importlib.util, json, os, sys, tempfile
os.environ[{variable!r}], tempfile._candidate_tempdir_list = os.getcwd(), list
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]  # our own install
spec = importlib.util.spec_from_file_location("handler.EndpointHandler", {str(llama / "handler.py")!r})
sys.path.insert(0, {str(llama)!r})
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
reply = module.EndpointHandler(sys.path[0])({{"inputs": "Hi", "parameters": {PARAMETERS}}})
print(json.dumps([reply, sys.modules["compute.jit"].__file__]))
"""
    ran = subprocess.run([sys.executable, "-I", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    reply, source = json.loads(ran.stdout)
    assert (reply["generated_tokens"] > 0, Path(source).is_relative_to(llama)) == (True, True)


def test_requirements_are_the_project_s_dependencies():
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]) <= set(listed)


def test_compose_publishes_on_loopback_builds_real_targets_and_outwaits_the_drain():
    targets = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert {name: service["profiles"] for name, service in services.items()} == {"cpu": ["cpu"], "gpu": ["gpu"]}
    for service in services.values():
        assert [re.sub(r"\$\{\w+:-(.*?)}", r"\1", port) for port in service["ports"]] == ["127.0.0.1:8080:8080"]
        assert service["build"]["target"] in targets
        assert int(service["stop_grace_period"].removesuffix("s")) >= Settings().drain_seconds + 5
        assert {name.lower().removeprefix("tierserve_") for name in service["environment"]} <= VARIABLES


def test_the_manifest_is_valid_and_its_probes_and_grace_fit_the_server(server, monkeypatch):
    resources = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    pod = resources[0]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert (probes, {server.get(path).status_code for path in probes}) == (["/live", "/live", "/health"], {200})
    for variable in container["env"]:
        assert variable["name"].lower().removeprefix("tierserve_") in VARIABLES
        monkeypatch.setitem(os.environ, variable["name"], variable.get("value", ""))
    monkeypatch.setenv("TIERSERVE_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it for the Service
    settings, pause = load_settings(), container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert settings.port == container["ports"][0]["containerPort"]
    assert pause + settings.drain_seconds + 5 <= pod["terminationGracePeriodSeconds"]
