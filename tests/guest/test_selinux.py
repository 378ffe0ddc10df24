"""Debian's SELinux policy, which has no rules for migd and drops its replies to a login."""

import json
import re

from host_checks import HALVES, message

LOGIN = "unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023"


def as_login(guest, arguments):
    """The exit code and the reply of migctl in the domain of a login. The policy is enforced only while it runs."""
    script = f"setenforce 1 || exit; migctl --json {arguments}; code=$?; setenforce 0; exit $code"
    done = guest.run(["runcon", LOGIN, "sh", "-c", script], check=False)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_migctl_gives_up_on_dropped_replies_and_changes_nothing_and_its_advice_works(guests):
    guest = guests("H100-80GB")
    guest.selinux = True
    guest.boot()

    for arguments in "status", "apply all-3g.40gb":
        code, reply = as_login(guest, arguments)
        assert code == 7 and "SELinux" in message(reply) and "--direct" in message(reply)
    assert guest.changes() == []

    code, _ = as_login(guest, "--direct apply all-3g.40gb")
    assert (code, guest.instances()) == (0, [HALVES])
    assert re.search("avc: +denied .*msgtype=method_return.*permissive=0", guest.out("journalctl -b -o cat"))
