"""Run two Ray nodes on loopback, each with a cache of its own, and print the address and the second's process id."""

import json
import os
import signal
from pathlib import Path

if __name__ == "__main__":
    # Without this file the head asks cloud metadata servers where it runs, even with usage statistics off.
    with (Path.home() / "ray_bootstrap_config.yaml").open("x") as file:
        file.write("{}")
    # Without the second, Ray replaces 127.0.0.1 with the address by which it would reach a public server.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # With statistics off, the head still posts one report to say so. No request can be made to this address.
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    # Ray would take 20 s to notice a dead node.
    fast_health_check = {"_system_config": {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}}
    for name, options in (("head", fast_health_check), ("second", {})):
        os.environ["LOWSIGHT_CACHE"] = str(Path.home() / name)
        node = cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True, **options)
    print(json.dumps([cluster.address, node.all_processes["raylet"][0].process.pid]), flush=True)
    signal.pause()
