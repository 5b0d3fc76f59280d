import subprocess

from tests.support.server import BIN, SCRIPTED, Server, environment


def test_schemathesis_gets_no_500(tmp_path):
    with Server(tmp_path, "-m", "scripted", "-c", 256, command=SCRIPTED) as server:
        for uuid in ("0", "1", "00"):
            server.put(uuid=uuid)
        options = "--checks not_a_server_error --max-examples 25 --seed 1 --phases coverage,fuzzing"
        url = f"http://127.0.0.1:{server.port}/openapi.json"
        run = subprocess.run(
            [BIN / "schemathesis", "run", url, *options.split()],
            cwd=tmp_path,
            env=environment(no_proxy="*"),
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout[-3000:]
        assert "A request failed" not in server.log
        for path in ("/complete", "/completion", "/api/v1/call"):
            assert f"POST {path} 200" in server.log
