"""What the tutorial and the worked failure show is what their commands print."""

import built
from transcript import Page, agrees


def test_only_times_and_elided_lines_may_differ():
    assert agrees("job 1, 34ms\n...\nready\n", "job 1,\n  1.2s\nmore\nready\n")
    assert not agrees("job 1, 34ms\n", "job 2, 34ms\n")
    assert not agrees("ready\n", "ready\nmore\n")


def test_the_tutorial(hosts, tmp_path):
    page = Page("guides/tutorial.md")
    laptop = hosts(gpus=None)
    page.save_listings(laptop)
    page.run_until(laptop, "## On a real host")

    host = hosts("2xA100-80GB", migd=False)
    page.save_listings(host)
    for package in built.build(tmp_path / "dist", "deb").glob("migd_*.deb"):
        host.copy_in(package, f"/home/tester/{package.name}")
    host.stand_in("nvidia-dcgm.service")
    page.run_until(host, "### When something is in the way")
    host.stand_in("train.service", command="simctl run 1 at=4 -- sleep infinity")
    page.run_until(host, "### After a reboot")
    host.reboot()
    page.run_until(host, "### Give a service")
    host.stand_in("chat.service")
    host.run("systemctl start train.service")
    page.run_until(host)


def test_the_worked_failure(hosts):
    host = hosts("4xH100-80GB")
    host.migctl("apply all-balanced")
    host.sim("gpu 3 lost=true")
    host.reboot()
    page = Page("guides/troubleshooting.md")
    page.run_until(host, "## A job has rolled back")
    host.reboot()
    assert host.migctl("status")["state"] == "ready"
    host.sim("fault create-gi fail nth=2")
    page.run_until(host)
