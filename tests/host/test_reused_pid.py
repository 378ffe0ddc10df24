"""A connection to the dynamic users' socket can outlive the process that made it, and polkit goes by that one's PID."""

import pytest

PID = 30000
# Process PID connects as `visitor` and stays, or hands its PID on to `tester`. migctl then calls over that connection.
CALL = f"""
import os, pathlib, select, signal, socket, subprocess, sys

def start(uid, work):
    done, tell = os.pipe()
    while True:
        pathlib.Path("/mnt/sys/kernel/ns_last_pid").write_text("{PID - 1}")
        pid = os.fork()
        if os.getpid() == {PID}:
            os.setuid(uid)
            work()
            os.write(tell, b"!")
            signal.pause()
        if pid == 0:
            os._exit(0)
        if pid == {PID}:
            return os.read(done, 1)
        os.waitpid(pid, 0)

def end():
    os.kill({PID}, signal.SIGKILL)
    os.waitpid({PID}, 0)

daemon, relay = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
start(61200, lambda: daemon.connect("/run/migd/dynamic-users.sock"))
if sys.argv[1] == "reused":
    end()
    start(1000, lambda: None)
relay.bind("/run/relay.sock")
os.chmod("/run/relay.sock", 0o666)
relay.listen()
migctl = subprocess.Popen(["migctl", "--address", "/run/relay.sock", "reset-failed"], user=61200)
client = relay.accept()[0]
while migctl.poll() is None:
    for source in select.select([client, daemon], [], [], 0.1)[0]:
        (daemon if source is client else client).sendall(source.recv(65536))
end()
sys.exit(migctl.returncode)
"""


@pytest.mark.parametrize(("pid", "code"), [("kept", 0), ("reused", 7)])
def test_a_caller_does_not_get_the_rights_of_another_users_process_that_has_its_pid_now(gpu_host, pid, code):
    host = gpu_host()
    host.run("useradd --uid 61200 visitor && mount -t proc proc /mnt")
    host.set_polkit_rule(f"if (subject.pid == {PID}) return polkit.Result.YES;")
    done = host.run(["python3", "-IS", "-c", CALL, pid], check=False)
    assert done.returncode == code, done.stderr
    assert ("the process that connected has ended" in done.stderr) == (pid == "reused")
