"""A stand-in for Talos's machined: its service API and its reboot call, on a Unix socket."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from protobuf_fields import field

REBOOT_MODES = {b"": "DEFAULT", b"\x08\x01": "POWERCYCLE", b"\x08\x02": "FORCE"}


@dataclass
class Service:
    state: str = "Running"
    event: str = ""
    oneshot: bool = False
    needs: str | None = None
    crashes: bool = False
    runs: int = 0


class Machined(grpc.GenericRpcHandler):
    def __init__(self, socket):
        self.services = {
            "cri": Service(),
            "kubelet": Service(),
            "ext-migd": Service(),
            "ext-dcgm": Service(),
            "ext-nvidia-persistenced": Service(),
            "ext-nvidia-cdi-gen": Service("Finished", oneshot=True, needs="ext-nvidia-persistenced"),
        }
        self.calls = []
        self.requests = 0
        self.on_call = lambda call: None
        self.lock = threading.Lock()
        self.server = grpc.server(ThreadPoolExecutor(4), handlers=[self])
        self.server.add_insecure_port(f"unix:{socket}")
        self.server.start()

    def stop(self):
        self.server.stop(None).wait()

    def service(self, details):
        package, _, method = details.method.rpartition("/")
        if package != "/machine.MachineService" or not hasattr(self, method):
            return None

        def handle(request, context):
            if dict(details.invocation_metadata).get("talos-role") not in ("os:operator", "os:admin"):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "not authorized")
            with self.lock:
                self.requests += 1
                return getattr(self, method)(request, context) or field(1, field(2, "done"))

        return grpc.unary_unary_rpc_method_handler(handle)

    def record(self, call):
        self.on_call(call)
        self.calls.append(call)

    def advance(self):
        """Moves each service one state on, so that a client sees every state that Talos passes through."""
        for name, service in self.services.items():
            if service.state == "Starting":
                service.state, service.event = "Waiting", f'Waiting for service "{service.needs or "cri"}" to be "up"'
            elif service.event.startswith("Waiting for") and self.services[service.needs or "cri"].state == "Running":
                service.state, service.event = "Running", f"Started task {name} (PID 4242) for container {name}"
            elif service.state == "Running" and service.crashes:
                service.state = "Waiting"
                service.event = f"Error running Containerd({name}), going to restart until it succeeds: exit code 1"
            elif service.state == "Running" and service.oneshot:
                service.state, service.event = "Finished", "Service finished successfully"
                service.runs += 1

    def settle(self):
        with self.lock:
            for _ in range(4):
                self.advance()

    def named(self, verb, request, context):
        name = request[2:].decode()
        if request != field(1, name) or name not in self.services:
            context.abort(grpc.StatusCode.UNKNOWN, f'service "{name}" not defined')
        if verb == "stop" and not name.startswith("ext-"):
            context.abort(grpc.StatusCode.UNKNOWN, f'service "{name}" doesn\'t support stop operation via API')
        self.record(f"{verb} {name}")
        return self.services[name]

    def ServiceList(self, request, context):
        listed = b""
        for name, service in sorted(self.services.items()):
            events = b"".join(field(1, field(1, text)) for text in ("Starting service", service.event))
            listed += field(2, field(1, name) + field(2, service.state) + field(3, events) + field(4, b"\x08\x01"))
        self.advance()
        return field(1, listed)

    def ServiceStop(self, request, context):
        service = self.named("stop", request, context)
        service.state, service.event = "Finished", "Service finished successfully"

    def ServiceStart(self, request, context):
        service = self.named("start", request, context)
        if service.state == "Finished":
            service.state = "Starting"

    def ServiceRestart(self, request, context):
        self.named("restart", request, context).state = "Starting"

    def Reboot(self, request, context):
        self.record(f"reboot {REBOOT_MODES[request]}")
