"""`ferl serve` in a process of its own, with the official client."""

import contextlib
import os
import signal
import subprocess

import openai

from support.runs import FERL

KEY = "sk-test"


@contextlib.contextmanager
def serving(model, *options, stop: signal.Signals, **environment):
    """A client of a new server, which must end cleanly on `stop`."""
    command = [FERL, "serve", model, "--port", "0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url or server.stderr.read()
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
                yield client
                server.send_signal(stop)
                out, err = server.communicate(timeout=60)
            assert (server.returncode, out) == (0, ""), err
            assert "Traceback" not in err and "warning" not in err and KEY not in err
        finally:
            server.kill()
