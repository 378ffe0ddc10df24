"""The part of slurm.conf that every test's cluster shares, on a test host or in a guest."""


def slurm_settings(controller, **own):
    """The settings, with `own` in place of the usual ones or beside them."""
    usual = {
        "ClusterName": "test",
        "SlurmctldHost": f"{controller}(127.0.0.1)",
        "SlurmUser": "slurm",
        "StateSaveLocation": "/var/lib/slurm/slurmctld",
        "SlurmdSpoolDir": "/var/lib/slurm/slurmd",
        "SlurmctldPidFile": "/run/slurmctld/slurmctld.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
    }
    last = {"GresTypes": "gpu", "PartitionName": "all Nodes=ALL Default=YES OverSubscribe=FORCE:8"}
    return "".join(f"{key}={value}\n" for key, value in (usual | own | last).items())
