"""Leaving blamed hosts out of a launch command."""

import os

import pytest

from hvdsafe.retry import spare_hosts

ADDRESSES = {"n2": {"192.0.2.2"}, "192.0.2.2": {"192.0.2.2"}, "192.0.2.1": {"192.0.2.1"}}


def plan(command, blamed="n2", most_on_a_host=1, copy=None):
    return spare_hosts.plan(command.split(), blamed.split(), most_on_a_host, copy, lambda name: ADDRESSES.get(name))


@pytest.mark.parametrize(
    ("command", "before", "after"),
    [
        ("mpirun -np 2 -H {} python t.py", "n1,n2,n3", "n1,n3"),
        ("env A=1 /opt/bin/mpirun --oversubscribe --host {} -n 4 ./t", "n1:2,n2:2,n3:2", "n1:2,n3:2"),
        ("mpirun --mca a /bin/sh --bind-to none -x A --np=4 --host={} t", "n1,n1,n2,n2,n3,n3", "n1,n1,n3,n3"),
        ("mpiexec.mpich -genv A 1 -genv B=2 -l -n 2 -hosts {} t", "n1,N2.example.org,n3", "n1,n3"),
        ("horovodrun --gloo --num-proc 2 --hosts {} hvdsafe run t.py -H n2 -n 9", "n1:1,me@n2:1,n3:1", "n1:1,n3:1"),
        ("mpirun -np 1 -H {} --tag-output python -f n2", "192.0.2.1,192.0.2.2", "192.0.2.1"),
        ("mpirun -np 1 -H {} t", "n2,n20", "n20"),
    ],
)
def test_a_list(command, before, after):
    assert plan(command.format(before)) == (command.format(after).split(), ["n2"], [])


@pytest.mark.parametrize("option", ["--hostfile", "-hostfile", "-machinefile", "-f"])
@pytest.mark.parametrize(
    ("blamed", "others"),
    [
        ("n2 slots=2\n", "n1 slots=2 max_slots=4\nn3 slots=2"),
        ("\ufeff n2\tslots = 2 # n1\r\n", "# n2 is slow\r\n\r\nn1 slots = 2\r\nn3 slots=2\r\n"),
        ("n2:2\n", "n1:2\nn3:2:ifhn=n3-ib\n"),
        ("n2\nn2\n", "n1\nn1\nn3\nn3\n"),
        ("n2\n", "n1\nn3\n"),
    ],
)
def test_a_file_is_copied(tmp_path, option, blamed, others):
    own, copy = tmp_path / "own", tmp_path / "copy"
    own.write_bytes((blamed + others).encode())
    assert plan(f"mpiexec -n 4 {option} {own} t", "n2", 2, copy).command == f"mpiexec -n 4 {option} {copy} t".split()
    assert (own.read_bytes(), copy.read_bytes()) == ((blamed + others).encode(), others.encode())
    assert "slots for 4 of 5" in plan(f"mpiexec -n 5 {option} {own} t", "n2", 2, copy).kept[0]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("mpirun -np 3 -H n1,n2,n3 t", "slots for 2 of 3"),
        ("horovodrun -np 4 -H n2:4 t", "slots for 0 of 4"),
        ("mpirun -np 2 -N 1 -H n1:8,n2:8 t", "slots for 1 of 2"),
        ("mpirun -np 2 --map-by ppr:1:node -H n1:8,n2:8 t", "slots for 1 of 2"),
        ("mpirun -H n1,n2,n3 python t.py -n 1", "without -np"),
        ("mpirun -np 1 -H n1-ib,n2-ib t", "no name or address"),
        ("mpirun -np 1 -H n1,n2 a : -np 1 b", "several"),
        ("mpirun -np 1 -H n1,n2 --rankfile ranks t", "fixes each rank"),
        ("mpirun -np 1 -H +n1,n2 t", "not a plain host name"),
        ("mpirun -np 1 --hostfile {pipe} t", "not a plain file"),
    ],
)
def test_a_host_that_must_stay(command, why, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    command = command.format(pipe=tmp_path / "pipe")
    found = plan(command)
    assert (found.command, list(found.left_out)) == (command.split(), []) and why in found.kept[0]


@pytest.mark.parametrize("command", ["python t.py -H n1,n2 -n 1", "mpirun -np 1 python t.py --host n1,n2", "srun t"])
def test_other_commands_are_left_alone(command):
    assert plan(command) == (command.split(), (), ())


def test_full_names():
    assert plan("mpirun -np 1 -H n1,n2 t", "n2.example.org").left_out == ["n2.example.org"]
    assert not plan("mpirun -np 1 -H n1,n2.example.com t", "n2.example.org").left_out


def test_one_spare_goes_to_the_first_of_two():
    found = plan("mpirun -np 2 -H n1,n2,n3 t", "n2 n1")
    assert (found.command[4], found.left_out, len(found.kept)) == ("n1,n3", ["n2"], 1)


def test_mpich_with_ranks_per_host():
    assert plan("mpiexec -n 8 -ppn 4 -hosts n1,n2,n3 t", most_on_a_host=4).left_out == ["n2"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("srun python t.py --nodes=2", "without --nodes, srun takes all nodes of the job"),
        ("srun -N2 --exclude=n7 python t.py", "the command chooses its nodes itself"),
        ("srun --nodes 2 -w n1,n2 python t.py", "the command chooses its nodes itself"),
    ],
)
def test_an_srun_that_has_no_spare_node_stays_as_it_is(monkeypatch, command, reason):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    assert plan(command) == (command.split(), (), [f"keeping n2: {reason}"])
