import subprocess
import sys

CODE = """
import sys, modelyard.client, nats.aio.transport
assert "aiohttp" not in sys.modules
import aiohttp
assert nats.aio.transport.aiohttp.ClientSession is aiohttp.ClientSession
"""


def test_a_client_loads_aiohttp_only_once_a_websocket_needs_it():
    assert subprocess.run([sys.executable, "-c", CODE], check=False).returncode == 0
