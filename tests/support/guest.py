"""A small Debian machine under qemu, with this checkout installed in /opt/sessions."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.llama_cpp_source import RELEASE
from tests.support.server import ROOT, free_port

PROGRAMS = ("debootstrap", "qemu-system-x86_64", "mke2fs", "ssh", "ssh-keygen")
TREE = Path(sys.prefix, f"guest-{RELEASE}")
"""The guest's files. They are kept, as making them takes minutes."""
CHECKOUT = "/home/ann/chat-sessions"

_PACKAGES = (
    "ca-certificates,curl,dbus,dbus-user-session,g++,libpam-systemd,linux-image-cloud-amd64,"
    "make,openssh-server,openssl,python3-venv,sudo,systemd-sysv,udev"
)
# The emulated processor may lack instructions that the host has.
_QUICK_BUILD = (
    "GGML_NATIVE=OFF;GGML_AVX2=ON;GGML_FMA=ON;GGML_F16C=ON;LLAVA_BUILD=OFF;SESSIONS_QUICK_BUILD=ON;"
    f"CMAKE_PROJECT_llama.cpp_INCLUDE={CHECKOUT}/installer/llama_cpp.cmake"
)
_SET_UP = """
id ann || useradd --create-home --shell /bin/bash --password '*' ann
echo 'ann ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/ann
printf '[Match]\\nName=e*\\n[Network]\\nDHCP=ipv4\\n' > /etc/systemd/network/any.network
systemctl enable systemd-networkd
echo guest > /etc/hostname
"""
_INSTALL = f"""
chown -R ann: /home/ann && chmod 755 /home/ann
cd {CHECKOUT}
python3 -m venv /opt/sessions
/opt/sessions/bin/pip install --quiet -c requirements.txt .
printf '127.0.0.1 localhost guest\\n' > /etc/hosts
"""


def _run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def _in_tree(script):
    variables = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    variables |= {"PATH": "/usr/sbin:/usr/bin", "SKBUILD_CMAKE_DEFINE": _QUICK_BUILD}
    _run(shutil.which("chroot"), TREE, "sh", "-ec", script, env=variables)


def make_disk(folder, home_files):
    """Writes `disk` and the login `key` into `folder`. `home_files` go into ann's home."""
    if not (TREE / "vmlinuz").exists():
        _run("debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", TREE)
    _in_tree(_SET_UP)
    for file in ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt"):
        shutil.copyfile(file, f"{TREE}{file}")  # So pip reaches the index as it does outside.
    checkout, home = Path(f"{TREE}{CHECKOUT}"), TREE / "home/ann"
    shutil.rmtree(checkout, ignore_errors=True)
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name)
    for file in home_files:
        shutil.copy(file, home)
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    (home / ".ssh").mkdir(exist_ok=True)
    shutil.copy(folder / "key.pub", home / ".ssh/authorized_keys")
    _in_tree(_INSTALL)
    _run("mke2fs", "-q", "-t", "ext4", "-d", TREE, folder / "disk", "12G")


class Guest:
    def __init__(self, folder, port):
        options = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": os.devnull,
            "ConnectTimeout": 20,
            "ServerAliveInterval": 30,
            "LogLevel": "ERROR",
        }
        self._ssh = ["ssh", "-F", "none", "-i", folder / "key", "-p", str(port)]
        self._ssh += [*(f"-o{name}={value}" for name, value in options.items()), "ann@127.0.0.1"]

    def attempt(self, script):
        command = [*self._ssh, f"set -e; cd {CHECKOUT}\n{script}"]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def run(self, script):
        """Runs a shell script as ann, in the checkout, and returns its output."""
        result = self.attempt(script)
        assert result.returncode == 0, result.stdout + result.stderr + self._journal()
        return result.stdout.strip()

    def wait_for(self, script, seconds=600):
        deadline = time.monotonic() + seconds
        while self.attempt(script).returncode:
            assert time.monotonic() < deadline, script + self._journal()
            time.sleep(3)

    def reboot(self):
        boot = self.run("cat /proc/sys/kernel/random/boot_id")
        self.attempt("sudo systemctl reboot")
        self.wait_for(f"grep -qv {boot} /proc/sys/kernel/random/boot_id")

    def _journal(self):
        return self.attempt("sudo journalctl -n 300 | grep -v -e sshd -e logind -e pam_").stdout


@contextmanager
def booted(folder):
    """The guest can reach nothing but itself."""
    port = free_port()
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "3G"),
        *("-kernel", TREE / "vmlinuz", "-initrd", TREE / "initrd.img"),
        *("-append", "root=/dev/vda rw console=ttyS0 mitigations=off"),
        *("-drive", f"file={folder / 'disk'},format=raw,if=virtio"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        *("-display", "none", "-serial", f"file:{folder / 'console'}"),
    ]
    with subprocess.Popen(command) as qemu:
        try:
            guest = Guest(folder, port)
            guest.wait_for("true")
            yield guest
        finally:
            qemu.kill()
