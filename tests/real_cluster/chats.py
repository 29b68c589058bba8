"""Steady chats from outside the cluster. None is sent twice, so each that is lost shows."""

import itertools
import threading
import time

import requests

from tests.real_cluster.installation import HELLO, until


class SteadyChats:
    """Two callers: one keeps its connection, and one opens a new one for each chat."""

    def __init__(self, yard, *models):
        self.seconds, self.lost = [], []
        self._yard, self._models, self._over = yard, models, threading.Event()
        self._threads = [
            threading.Thread(target=self._chat, args=[client])
            for client in (requests.Session(), requests)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def __str__(self):
        answered, lost, slowest = len(self.seconds), len(self.lost), max(self.seconds, default=0)
        return f"{answered} chats answered and {lost} lost, the slowest in {slowest:.1f} s"

    def go_on(self):
        """Wait for ten more answers, with none lost so far."""
        enough = len(self.seconds) + 10
        until(lambda: self.lost or len(self.seconds) >= enough)
        assert not self.lost, self.lost

    def _chat(self, client):
        headers = {"Authorization": f"Bearer {self._yard.key}"}
        for model in itertools.cycle(self._models):
            url, start = f"{self._yard.url}/models/{model}/chat", time.monotonic()
            try:
                answer = client.post(url, json=HELLO, headers=headers, timeout=30)
                assert "model_output" in answer.json(), answer.text
                self.seconds.append(time.monotonic() - start)
            except (requests.RequestException, AssertionError) as error:
                self.lost.append(f"{time.strftime('%X')} {error!r}")
            if self._over.wait(0.1):
                return
