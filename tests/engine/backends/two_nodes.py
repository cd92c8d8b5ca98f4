"""Runs a Ray cluster of two nodes on loopback until its input closes. Prints where it is, as JSON."""

import json
import os
import socket
import sys
import threading
import time

from harness.engine.backends.ray_connection import connected

os.environ["NODE"] = "head"
with connected("local") as ray, socket.socket() as reserved:
    # `ray start` joins no cluster on loopback, so the second node is made as Ray's own tests make it.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = ray._private.worker._global_node
    os.environ["NODE"] = "second"
    parameters = RayParams(
        gcs_address=head.gcs_address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=100 << 20,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        include_log_monitor=False,
    )
    second = Node(parameters, head=False, shutdown_at_exit=True, spawn_reaper=True)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    reserved.close()
    head._ray_params.ray_client_server_port = port
    head.start_ray_client_server()
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        raylet = second.all_processes["raylet"][0].process
        threading.Thread(target=raylet.wait, daemon=True).start()  # its workers take a zombie for alive
        print(
            json.dumps({"gcs": head.gcs_address, "client_port": port, "second_raylet": raylet.pid}),
            flush=True,
        )
        sys.stdin.read()
    finally:
        second.kill_all_processes(check_alive=False)
