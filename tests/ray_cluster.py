"""python -m tests.ray_cluster PORT NAME=VALUE...: `serve run` on a loopback Ray, until its input ends."""

import os
import sys
import tempfile
from pathlib import Path

from configs.folders import cache_folder


def keep_to_loopback():
    """In each worker. Serve opens a port for every replica on all addresses, and has no setting for that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        # Even with usage statistics off, Ray asks the clouds' metadata services where it is, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {
            "XDG_CACHE_HOME": str(cache_folder().parent),
            "HOME": home,
            "PYTHONPATH": str(Path(__file__).parents[1]),  # workers import this module
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or the test's own clients starve a replica that is starting
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps every part to loopback
        }
        import ray
        from ray import serve
        from ray.serve import scripts

        options = {"include_dashboard": False, "object_store_memory": 100 << 20, "_temp_dir": home}
        options["runtime_env"] = {"worker_process_setup_hook": "tests.ray_cluster.keep_to_loopback"}
        ray.init("local", num_cpus=2, num_gpus=0, _node_ip_address="127.0.0.1", **options)
        serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
        scripts.run.main(["--non-blocking", "server.ray_serve:build", *sys.argv[2:]], standalone_mode=False)
        sys.stdin.read()
        ray.shutdown()
