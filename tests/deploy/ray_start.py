"""`ray start`, kept to this machine."""

import sys

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port
from ray.scripts.scripts import start


def replace(owner, name, value):
    getattr(owner, name)  # Fails if Ray has moved it, and so would no longer be held back.
    setattr(owner, name, value)


def start_raylet(node, *args, stock=Node.start_raylet, **kwargs):
    """Answers for the dashboard's agent, which has a fixed 15 s to say that it serves nothing."""
    persist_port(node.get_session_dir_path(), node._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, -1)
    stock(node, *args, **kwargs)


replace(Node, "start_raylet", start_raylet)
# Even with the dashboard and usage reporting off, this process asks three clouds' metadata
# services where it runs, and tells Ray's makers that reporting is off.
replace(Node, "start_api_server", lambda *_, **__: None)
replace(Node, "start_ray_client_server", lambda *_: None)  # Unused, and its port is fixed.
# Ray finds its own address by routing to a public name server. The variable that stops its other
# processes from doing so also forbids a second node, so here it is overruled.
replace(services, "node_ip_address_from_perspective", lambda *_: "127.0.0.1")
replace(ray_constants, "ENABLE_RAY_CLUSTER", True)

start(sys.argv[1:])
