"""Runs one worker node, from JSON options, the way that ray.cluster_utils adds one.

That module cannot give a node a Python of its own, and `ray start` joins no cluster that is held to loopback.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    node = Node(RayParams(node_manager_port=0, **json.loads(sys.argv[1])), head=False)
    print("Ray runtime started", flush=True)
    signal.pause()
