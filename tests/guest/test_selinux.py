"""Debian's SELinux policy, which has no rules for migd and drops its replies to a login."""

import json

from host_checks import HALVES

LOGIN = "unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023"


def as_login(guest, arguments):
    """The exit code and the reply of migctl in the domain of an administrator's login, while the policy is enforced."""
    guest.write("/usr/local/bin/use-migd", f"migctl --json {arguments} >/tmp/reply; echo $? >/tmp/code\n")
    unit = f"systemd-run --wait -p SELinuxContext={LOGIN} /bin/bash /usr/local/bin/use-migd"
    guest.run(f"rm -f /tmp/reply /tmp/code; setenforce 1; {unit} >/dev/null 2>&1; setenforce 0")
    return int(guest.read("/tmp/code")), json.loads(guest.read("/tmp/reply"))


def test_migctl_gives_up_on_dropped_replies_and_changes_nothing_and_its_advice_works(guests):
    guest = guests("H100-80GB")
    guest.selinux = True
    guest.boot()

    for arguments in "status", "apply all-3g.40gb":
        code, reply = as_login(guest, arguments)
        assert code == 7 and "SELinux" in reply["error"]["message"] and "--direct" in reply["error"]["message"]
    assert guest.changes() == []
    denials = guest.out("journalctl -b -o cat --grep 'avc: +denied.*tclass=dbus permissive=0'")
    assert "msgtype=method_return" in denials

    code, _ = as_login(guest, "--direct apply all-3g.40gb")
    assert (code, guest.instances()) == (0, [HALVES])
