"""Both units under a real systemd, installed as docs/running.md says: `make test-systemd`."""

import json
import os
import shlex
import shutil
from dataclasses import dataclass

import pytest

from tests.support import guest as guests
from tests.support.tiny_gguf import write_gguf

SESSIONS = "/opt/sessions/bin/sessions"
MODEL = "/home/ann/tiny:1.gguf"
WATCHDOG = "[Service]\nWatchdogSec=60\n"  # In place of five minutes.


@dataclass
class Unit:
    guest: guests.Guest
    systemctl: str
    journalctl: str
    port: int
    config: str

    def call(self, method, path, body=None):
        key = '-H "Authorization: Bearer $(sudo tail -n1 /etc/sessions/api-key)"'
        data = f"-d {shlex.quote(json.dumps(body))}" if body else ""
        url = f"localhost:{self.port}{path}"
        return json.loads(
            self.guest.run(f"curl -sS --fail-with-body -X {method} {key} {data} {url}")
        )

    def turn(self, **fields):
        return self.call("POST", "/chat", {"uuid": "a", "query": "Hi", "max_length": 4, **fields})

    def show(self, name):
        return self.guest.run(f"{self.systemctl} show sessions --value -p {name}")

    def journal(self):
        return self.guest.run(f"{self.journalctl} -u sessions -o cat")

    def wait_for_restart(self, old_pid):
        self.guest.wait_for(
            f"test $({self.systemctl} show sessions --value -p MainPID) != {old_pid}\n"
            f"{self.systemctl} is-active sessions"
        )


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, guests.PROGRAMS)):
        pytest.skip("This needs root, and: apt install debootstrap qemu-system-x86 openssh-client")
    folder = tmp_path_factory.mktemp("guest")
    guests.make_disk(folder, [write_gguf(folder / "tiny:1.gguf", "llama", q8=True)])
    with guests.booted(folder) as guest:
        yield guest


def install(guest, command, unit_folder, sudo=""):
    """Run `service install`, and then the commands that it prints."""
    printed = guest.run(f"{sudo} {SESSIONS} service install {command}")
    drop_in = f"{unit_folder}/sessions.service.d/watchdog.conf"
    guest.run(f"printf '{WATCHDOG}' | {sudo} install -D -m 644 /dev/stdin {drop_in}")
    guest.run("\n".join(printed.splitlines()[1:]))


@pytest.fixture(scope="module")
def units(guest):
    system = Unit(guest, "sudo systemctl", "sudo journalctl", 8013, "/etc/sessions/sessions.toml")
    user = Unit(guest, "systemctl --user", "journalctl --user", 8014, "/home/ann/sessions.toml")
    guest.run(f"""
        sudo install -D -m 644 systemd/sessions.toml {system.config}
        sudo sed -i 's|^model = .*|model = "{MODEL}"|' {system.config}
        sudo sh -c 'umask 077; openssl rand -hex 24 > /etc/sessions/api-key'
        sed s/8013/{user.port}/ {system.config} > {user.config}
    """)
    flags = f"--config {system.config} --api-key-file /etc/sessions/api-key"
    install(guest, flags, "/etc/systemd/system", "sudo")
    install(guest, f"--user --config {user.config}", "~/.config/systemd/user")
    return {"system": system, "user": user}


@pytest.fixture(params=["system", "user"])
def unit(units, request):
    return units[request.param]


def test_it_is_ready_once_started_with_its_own_kernels(unit):
    assert unit.call("GET", "/health")["status"] == "ok"
    unit.call(
        "PUT", "/prompt", {"uuid": "a", "messages": [{"role": "system", "content": "s" * 300}]}
    )
    assert unit.turn()["tokens"] > 0
    journal = unit.journal()
    print(journal)
    assert "Compiling" in journal and "CPU kernels: ours" in journal


def test_a_reload_offers_a_new_model_and_takes_a_new_key(unit):
    pid = unit.show("MainPID")
    unit.guest.run(f"""
        sudo sed -i '$a [models.other]\\nmodel = "{MODEL}"' {unit.config}
        sudo sh -c 'openssl rand -hex 24 > /etc/sessions/api-key'
        sudo systemctl reload sessions
        {unit.systemctl} reload sessions
    """)
    unit.guest.wait_for(f"{unit.journalctl} -u sessions | grep -q 'Reread the models: .*other'")
    assert unit.turn(model="other")["model"] == "other" and unit.show("MainPID") == pid


@pytest.mark.parametrize(
    "fault, result",
    [
        ("kill -9 {pid}", "signal"),
        ("kill -9 $(cat /proc/{pid}/task/{pid}/children)", "exit-code"),
        ("kill -STOP $(cat /proc/{pid}/task/{pid}/children)", "watchdog"),
    ],
)
def test_it_comes_back_with_its_conversations(unit, fault, result):
    before, pid = unit.turn(), unit.show("MainPID")
    unit.guest.run(f"sudo {fault.format(pid=pid)}")
    unit.wait_for_restart(pid)
    failures = [line for line in unit.journal().splitlines() if "Failed with result" in line]
    assert f"'{result}'" in failures[-1]
    assert unit.turn()["prompt_tokens"] > before["prompt_tokens"]


def test_both_start_after_a_reboot_with_their_kv_caches(guest, units):
    before = {name: unit.turn() for name, unit in units.items()}
    guest.reboot()
    for name, unit in units.items():
        guest.wait_for(f"{unit.systemctl} is-active sessions")
        assert unit.turn()["cached_tokens"] >= before[name]["prompt_tokens"] - 8
        assert unit.show("NRestarts") == "0"
    assert guest.run("loginctl show-user ann --value -p Linger") == "yes"


def test_a_mistake_in_the_settings_is_not_retried(unit):
    unit.guest.run(f"sudo sed -i '1i slots = 0' {unit.config}")
    assert unit.guest.attempt(f"{unit.systemctl} restart sessions").returncode
    assert (unit.show("ActiveState"), unit.show("ExecMainStatus")) == ("failed", "4")
