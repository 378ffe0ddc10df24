"""A stand-in for the PodResources socket of a Talos node's kubelet. `tests/kubelet` has the real one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from protobuf_fields import field


@contextmanager
def kubelet_with_pod(root, name, resource, uuid):
    """Answers that one pod in the namespace `default` holds one device."""
    devices = field(1, resource) + field(2, uuid)
    pod = field(1, name) + field(2, "default") + field(3, field(1, "main") + field(2, devices))
    answers = {"List": field(1, pod), "GetAllocatableResources": field(1, devices)}
    methods = {
        method: grpc.unary_unary_rpc_method_handler(lambda request, context, answer=answer: answer)
        for method, answer in answers.items()
    }
    handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[handler])
    server.add_insecure_port(f"unix:{root}/var/lib/kubelet/pod-resources/kubelet.sock")
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()
