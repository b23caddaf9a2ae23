"""Slurm with three nodes, all on one Machine."""

import re

from tests.jobs.harness import wait_until
from tests.schedulers.machine import HOSTS

CONFIGURATION = """
ClusterName=hvdsafe
SlurmctldHost=a
SlurmUser=root
# A requeued job waits until its credential has expired, by default for two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
TmpFS={folder}/tmp
MailProg=/bin/true
MpiDefault=pmix
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=a Port=6818 CPUs=2
NodeName=b Port=6819 CPUs=2
NodeName=c Port=6820 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    heading = "srun"

    def __init__(self, machine, suffix=""):
        """With a `suffix`, the hosts' own names differ from those of the nodes."""
        self.machine, folder = machine, machine.folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        machine.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        machine.run("mungekey", "--keyfile=munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        # Without --force it wants a socket that all users can reach, and the folder is private.
        machine.start_daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, machine.logs)
        machine.start_daemon("slurmctld", "-D")
        for host in HOSTS:
            machine.start_daemon("slurmd", "-D", "-N", host, host=host + suffix)
        wait_until(lambda: machine.call("sinfo", "-Nho", "%t").stdout.split() == ["idle"] * len(HOSTS), machine.logs)

    def submit(self, script, words, env):
        words = ["--parsable", "--ntasks=2", "--output=log", *words, script]
        return self.machine.run("sbatch", *words, cwd=script.parent, env=env).strip()

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.machine.run("scontrol", "show", "job", job)))

    def exit_status(self, job):
        """None until the job has ended for good."""
        shown = self.show(job)
        if shown["JobState"] in ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING"):
            return None
        status, signal = map(int, shown["ExitCode"].split(":"))
        return 128 + signal if signal else status

    def suspend(self, job):
        self.machine.run("scontrol", "suspend", job)

    def resume(self, job):
        self.machine.run("scontrol", "resume", job)

    def announce_end(self, job):
        """Slurm looks at time limits twice a minute."""
        self.machine.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")

    def lift_time_limit(self, job):
        self.machine.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    def cancel(self, job):
        self.machine.call("scancel", job)
